"""Trained models against transformers. Run with `-m real_model`; `-s` prints the figures."""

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


@functools.cache
def reference(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return tokens, logprobs[range(len(tokens) - 1), tokens[1:]].numpy()


def prompt_logprobs(name, tokens, **settings):
    with LLM(name, use_tqdm_on_load=False, **settings) as llm:
        (result,) = llm.generate(TEXT, SamplingParams(max_tokens=1, logprobs=0, prompt_logprobs=0), use_tqdm=False)
    assert result.prompt_token_ids == tokens
    return tiny.logprobs_of(result)[:-1]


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
    tokens, want = reference(MODEL)
    ratio = np.exp(want.mean() - prompt_logprobs(MODEL, tokens, **settings).mean())
    print(f"\n{settings}: perplexity {ratio - 1:+.2%}")
    assert abs(ratio - 1) < 0.04


def test_a_model_on_the_hub_is_refused_before_its_weights_are_downloaded(tmp_path):
    with pytest.raises(ConfigError, match="positions"):
        LLM(LLAMA, download_dir=str(tmp_path), max_model_len=10**6)
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))

    subprocess.run([COMMAND, "convert", LLAMA, tmp_path / "out", "--download-dir", tmp_path], check=True)
    tokens, want = reference(LLAMA)
    assert np.abs(prompt_logprobs(tmp_path / "out", tokens, dtype="float32") - want).max() < 5e-3


def test_it_answers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(MODEL, quantization="int8", use_tqdm_on_load=False) as llm:
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=200), use_tqdm=False)
    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].finish_reason == "stop"
