"""Compares incremental detokenization with decoding all the tokens at once."""

import pytest
import tiny
import transformers
from fuzzing import fuzz
from hypothesis import given
from hypothesis import strategies as st
from servers import Server
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tpu_serve import SamplingParams
from tpu_serve.engine.text.detokenizer import ContextDecoder, Detokenizer

ALPHABET = "ab é潮🌊"
BYTES = Tokenizer(models.BPE())
BYTES.pre_tokenizer, BYTES.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
BYTES.train_from_iterator(
    ["abab aab bba aé aé a潮 a🌊 b🌊"],
    trainers.BpeTrainer(vocab_size=264, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False),
)
repeatable = fuzz(500)


def pieces_of(tokenizer, prompt, tokens, hidden=frozenset(), **params):
    """Returns the text that the detokenizer emits for each token and at the end, and the stop string that it found."""
    detokenizer, pieces = Detokenizer(ContextDecoder(tokenizer), prompt, SamplingParams(**params), hidden), []
    for token in tokens:
        pieces.append(detokenizer.push(token, may_stop=True))
        if detokenizer.stopped_by:
            break
    return [*pieces, detokenizer.finish(may_stop=True)], detokenizer.stopped_by


@repeatable
@given(st.text(ALPHABET, max_size=20), st.lists(st.text(ALPHABET, min_size=1, max_size=4), max_size=3), st.booleans())
def test_text_ends_at_the_first_complete_stop(text, stops, include):
    expected, reason = text, None
    for end in range(len(text), 0, -1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            reason = max(ending, key=len)
            expected = text[: end if include else end - len(reason)]
    tokens = BYTES.encode(text).ids
    pieces, stopped_by = pieces_of(
        BYTES, BYTES.encode("é🌊").ids, tokens, stop=stops, include_stop_str_in_output=include
    )
    assert ("".join(pieces), stopped_by) == (expected, reason)


@repeatable
@given(st.lists(st.integers(0, 263), min_size=1, max_size=6), st.lists(st.integers(0, 263), max_size=12))
def test_any_bytes_decode_as_they_do_at_once(prompt, tokens):
    assert "".join(pieces_of(BYTES, prompt, tokens)[0]) == BYTES.decode(tokens)


def test_only_what_could_begin_a_stop_is_held_back():
    tokens = [BYTES.token_to_id(character) for character in "xaxab"]
    assert pieces_of(BYTES, [0], tokens, stop="abc")[0] == ["x", "", "ax", "", "", "ab"]


def sentencepiece():
    """Builds a tokenizer like Mixtral's: it has a token for each byte, and its decoder strips the first space."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"goup", "▁g", "▁go", "up", "▁up"]
    merges = [("▁", "g"), ("▁g", "o"), ("u", "p"), ("▁", "up")]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("prompt", ["go", "go 潮汐", "go 🌊", "潮"])
@pytest.mark.parametrize("ending", [[], [0] * 5])
@pytest.mark.parametrize(
    ("pieces", "text"), [("▁up ▁up", " up up"), ("up", "up"), ("<0xC3> <0xA9> <0xC3> ▁up ▁up", "é\ufffd up up")]
)
def test_sentencepiece_spaces_and_stray_bytes(prompt, ending, pieces, text):
    tokenizer = sentencepiece()
    tokens = list(map(tokenizer.token_to_id, pieces.split()))
    assert "".join(pieces_of(tokenizer, tokenizer.encode(prompt).ids + ending, tokens, hidden={0})[0]) == text


def test_sentencepiece_drops_the_space_that_begins_the_text():
    tokenizer = sentencepiece()
    assert "".join(pieces_of(tokenizer, [0], tokenizer.encode("go up").ids, hidden={0})[0]) == "go up"


def test_sentencepiece_logprobs_have_a_distinct_text_for_each_token(tmp_path):
    model, core = tiny.write(tmp_path, "mixtral"), sentencepiece()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>").save_pretrained(tmp_path)
    with Server(model.folder, "--max-num-batched-tokens=16") as server:
        body = dict(model="", prompt="go 潮汐", temperature=0, logit_bias={core.token_to_id("▁up"): 100}, max_tokens=1)
        assert server.ready().openai.completions.create(**body).choices[0].text == " up"
        body |= dict(prompt="go upup up" * 4, echo=True, logprobs=20)
        logprobs = server.openai.completions.create(**body).choices[0].logprobs
    assert logprobs.tokens[:4] == [" go", " up", "up", " up"]
    assert all(len(top) >= 20 for top in logprobs.top_logprobs[1:])
    assert [top[text] for text, top in zip(logprobs.tokens[1:], logprobs.top_logprobs[1:], strict=True)] == (
        logprobs.token_logprobs[1:]
    )
