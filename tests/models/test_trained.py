"""Trained models against transformers. Run with `-m real_model`; `-s` prints the figures."""

import contextlib
import functools
import subprocess

import numpy as np
import pytest
import tiny
import torch
import transformers
from servers import COMMAND

from tpu_serve import LLM, ConfigError, SamplingParams

pytestmark = pytest.mark.real_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """\
The harbour at the mouth of the river dries out twice a day. At low water the boats lie on their sides in the mud, and
children walk out to the channel markers with buckets, looking for crabs. Six hours later there are four metres of
water over the same ground. The fishermen who keep their boats there do not own watches, or say that they do not; they
know the hour from the colour of the sandbank and from the way the moorings pull.

The cause of all this is the Moon, helped by the Sun. Gravity weakens with distance, so the Moon pulls harder on the
near side of the Earth than on its centre, and harder on the centre than on the far side. The oceans are stretched into
two bulges, and the planet turns beneath them. When the Sun and the Moon are in line, at new moon and at full moon,
their effects add up and the range is large. A week later they pull at right angles, and the range is small.

A program that predicts the tide needs none of this physics. It fits a sum of cosines to a year of measurements:

def height(hours, constituents):
    total = 0.0
    for amplitude, speed, phase in constituents:
        total += amplitude * math.cos(math.radians(speed * hours - phase))
    return total

With about forty terms the prediction is good to a few centimetres, unless the wind blows hard from the sea. Then the
water may stand a metre higher than the table says, and the people in the lowest street carry their furniture upstairs.
"""


class RoundedToInt8(torch.overrides.TorchFunctionMode):
    """Rounds each row of both operands of a model's projections: W8A8, simulated in float32."""

    def __init__(self, model):
        self.storages = {p.untyped_storage().data_ptr() for name, p in model.named_parameters() if "_proj" in name}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[1].untyped_storage().data_ptr() in self.storages:
            args = (*map(tiny.rounded_rows, args[:2]), *args[2:])
        return function(*args, **kwargs or {})


@functools.cache
def reference(name, w8a8=False):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    options = dict(experts_implementation="eager") if w8a8 else {}  # so that an expert is a call of linear
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    with torch.no_grad(), RoundedToInt8(model) if w8a8 else contextlib.nullcontext():
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return tokens, logprobs[range(len(tokens) - 1), tokens[1:]].numpy()


def prompt_logprobs(name, tokens, **settings):
    with LLM(name, use_tqdm_on_load=False, **settings) as llm:
        (result,) = llm.generate(TEXT, SamplingParams(max_tokens=1, logprobs=0, prompt_logprobs=0), use_tqdm=False)
    assert result.prompt_token_ids == tokens
    return tiny.logprobs_of(result)[:-1]


@functools.cache
def losses(**settings):
    """How far each token's log-probability falls below the reference's."""
    tokens, want = reference(MODEL)
    return want - prompt_logprobs(MODEL, tokens, **settings)


@pytest.mark.parametrize("name", [MODEL, LLAMA])
def test_float32_is_exact(name):
    tokens, want = reference(name)
    error = np.abs(prompt_logprobs(name, tokens, dtype="float32") - want).max()
    print(f"\n{name} in float32: largest error {error:.1e} over {len(tokens)} tokens")
    assert error < 5e-3


@pytest.mark.parametrize(
    "settings",
    [{}, dict(quantization="int8"), dict(quantization="int8", quantize_activations=True), dict(quantization="fp8")],
    ids=str,
)
def test_perplexity(settings):
    lost = losses(**settings)
    ratio = np.exp(lost.mean())
    print(f"\n{settings}: perplexity {ratio - 1:+.2%}, standard error {lost.std() / np.sqrt(len(lost)):.2%}")
    assert abs(ratio - 1) < 0.04


def test_w8a8_loses_no_more_than_its_rounding():
    simulated = reference(MODEL)[1] - reference(MODEL, w8a8=True)[1]
    ours, theirs = (np.sqrt(np.mean(x**2)) for x in (losses(quantization="int8", quantize_activations=True), simulated))
    print(f"\nW8A8: RMS error {ours:.3f}, and {theirs:.3f} in transformers")
    assert ours < 1.25 * theirs  # either moves by 8% with the last bit of the activations


def test_a_model_on_the_hub_is_refused_before_its_weights_are_downloaded(tmp_path):
    with pytest.raises(ConfigError, match="positions"):
        LLM(MODEL, download_dir=str(tmp_path), max_model_len=10**6)
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))

    subprocess.run([COMMAND, "convert", MODEL, tmp_path / "out", "--download-dir", tmp_path], check=True)
    tokens, want = reference(MODEL)
    assert np.abs(prompt_logprobs(tmp_path / "out", tokens, dtype="float32") - want).max() < 5e-3


def test_neither_drafts_nor_neighbours_change_a_bit():
    params = SamplingParams(temperature=0, max_tokens=48, logprobs=0)
    drafts = dict(method="ngram", num_speculative_tokens=5, prompt_lookup_max=1)
    outputs = []
    for config, prompts in [(None, [TEXT[:300]]), (drafts, [TEXT[:300], TEXT[300:400], "a"])]:
        with LLM(MODEL, quantization="int8", speculative_config=config, use_tqdm_on_load=False) as llm:
            outputs.append(llm.generate(prompts, params, use_tqdm=False)[0].outputs)
            accepted = sum(llm._engine.speculation_stats.accepted_at)
    assert accepted and outputs[0] == outputs[1]


def test_it_answers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(MODEL, quantization="int8", use_tqdm_on_load=False) as llm:
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=200), use_tqdm=False)
    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].finish_reason == "stop"
