"""A trained model against transformers. Run with `-m real_model`; `-s` prints the figures."""

import numpy as np
import pytest
import tiny
import torch
import transformers

from tpu_serve import LLM, SamplingParams

pytestmark = pytest.mark.real_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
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


@pytest.fixture(scope="module")
def reference():
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return tokens, logprobs[range(len(tokens) - 1), tokens[1:]].numpy()


def prompt_logprobs(tokens, **settings):
    with LLM(MODEL, use_tqdm_on_load=False, **settings) as llm:
        (result,) = llm.generate(TEXT, SamplingParams(max_tokens=1, logprobs=0, prompt_logprobs=0), use_tqdm=False)
    assert result.prompt_token_ids == tokens
    return tiny.logprobs_of(result)[:-1]


def test_float32_is_exact(reference):
    tokens, want = reference
    error = np.abs(prompt_logprobs(tokens, dtype="float32") - want).max()
    print(f"\nfloat32: largest error {error:.1e} over {len(tokens)} tokens")
    assert error < 5e-3


@pytest.mark.parametrize(
    "settings",
    [{}, dict(quantization="int8"), dict(quantization="int8", quantize_activations=True), dict(quantization="fp8")],
    ids=str,
)
def test_perplexity(reference, settings):
    tokens, want = reference
    ratio = np.exp(want.mean() - prompt_logprobs(tokens, **settings).mean())
    print(f"\n{settings}: perplexity {ratio - 1:+.2%}")
    assert abs(ratio - 1) < 0.04


def test_it_answers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(MODEL, quantization="int8", use_tqdm_on_load=False) as llm:
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=200), use_tqdm=False)
    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].finish_reason == "stop"
