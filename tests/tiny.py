"""Small random checkpoints, written by transformers and quantized by compressed-tensors, with their reference."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tpu_serve import LLM, SamplingParams

VOCAB, END = 300, 256
SMALL = dict(max_model_len=128, max_num_seqs=4, max_num_batched_tokens=16, use_tqdm_on_load=False)
TEMPLATE = (
    "{{ greeting | default('') }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# No multiplier is 1, and no size divides by 4.
COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=96,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    num_experts_per_tok=3,
    max_position_embeddings=512,
    rope_parameters=dict(rope_type="default", rope_theta=5e4),
    rms_norm_eps=1e-4,
    bos_token_id=None,
    eos_token_id=END,
)
FAMILIES = {
    "qwen3_moe": dict(head_dim=64, num_experts=10, moe_intermediate_size=42, intermediate_size=70, norm_topk_prob=True),
    "granitemoe": dict(
        num_local_experts=10,
        intermediate_size=42,
        tie_word_embeddings=True,
        embedding_multiplier=5.0,
        attention_multiplier=0.2,
        residual_multiplier=0.4,
        logits_scaling=0.7,
    ),
}


@dataclass(frozen=True)
class Tiny:
    folder: Path
    reference: transformers.PreTrainedModel  # in float32, on exactly the weights that the folder encodes

    def llm(self, **settings):
        return LLM(self.folder, **SMALL | dict(dtype="float32") | settings)

    def logprobs(self, tokens):
        with torch.no_grad():
            return self.reference(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logprobs(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def edited(self, folder, config=None, tensors=None):
        """A copy of the folder, with functions applied in place to its config and its tensors."""
        shutil.copytree(self.folder, folder)
        if config:
            content = json.loads((folder / "config.json").read_text())
            config(content)
            (folder / "config.json").write_text(json.dumps(content))
        if tensors:
            content = load_file(self.folder / "model.safetensors")
            tensors(content)
            save_file(content, folder / "model.safetensors")
        return Tiny(folder, self.reference)


def write(folder, family="qwen3_moe", *, fused=False, dtype=torch.bfloat16, numbers=None, plain="$^", **overrides):
    """`numbers` is a type and a strategy of compressed-tensors; tensors that match `plain` are left unquantized."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, tensor in model.named_parameters():
        if tensor.ndim == 1:
            tensor.normal_(0 if name.endswith("bias") else 1, 0.25)
        else:  # rows differ in size, so that a misplaced scale shows
            tensor.normal_(0, tensor.shape[-1] ** -0.5).mul_(torch.empty(*tensor.shape[:-1], 1).uniform_(0.5, 2))
    model.to(dtype).save_pretrained(folder, save_original_format=not fused)
    byte_tokenizer(folder)

    if numbers:
        stored, decoded, section = _compress(load_file(folder / "model.safetensors"), *numbers, plain)
        save_file(decoded, folder / "model.safetensors")
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    if numbers:
        for tensor in reference.parameters():
            tensor.data = tensor.data.clone()  # it may still be mapped from the file that is replaced next
        save_file(stored, folder / "model.safetensors")
        content = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(content | dict(quantization_config=section)))
    return Tiny(folder, reference)


def _compress(tensors, kind, strategy, plain):
    arguments = QuantizationArgs(num_bits=8, type=kind, strategy=strategy)
    stored, decoded = {name: tensor.clone() for name, tensor in tensors.items()}, dict(tensors)
    for name, tensor in tensors.items():
        if re.search(r"(_proj|_linear)(\.weight)?$", name) and not re.search(plain, name):
            each = [_compress_matrix(matrix, arguments) for matrix in tensor.float().reshape(-1, *tensor.shape[-2:])]
            parts = (torch.stack(part) if tensor.ndim == 3 else part[0] for part in zip(*each, strict=True))
            stored[name], stored[f"{name}_scale"], decoded[name] = parts
            if strategy == "tensor" and tensor.ndim == 2:
                stored[name.replace(".weight", ".input_scale")] = torch.tensor([0.02])
    by_token = dict(strategy="token", dynamic=True) if strategy == "channel" else dict(strategy="tensor")
    activations = QuantizationArgs(num_bits=8, type=kind, **by_token)
    section = QuantizationConfig(
        config_groups=dict(
            group_0=QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=activations)
        ),
        format=f"{kind}-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    return stored, decoded, section.model_dump(mode="json")


def _compress_matrix(matrix, arguments):
    over = dict(dim=1, keepdim=True) if arguments.strategy == "channel" else {}
    scale, zero = calculate_qparams(matrix.amin(**over), matrix.amax(**over), arguments)
    values = quantize(matrix, scale, zero, arguments, dtype=arguments.pytorch_dtype())
    return values, scale, dequantize(values, scale, zero, arguments, dtype=torch.float32)


def byte_tokenizer(folder):
    """A token a byte, so that characters span tokens. It knows fewer ids than the model has, as is common."""
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def run(llm, prompts, **params):
    """Greedy and of fixed length, unless `params` say otherwise."""
    params = SamplingParams(**dict(temperature=0, max_tokens=8, ignore_eos=True) | params)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def logprobs_of(result):
    """Those of the prompt after its first token, then those of the output."""
    output = result.outputs[0]
    tokens, entries = result.prompt_token_ids + output.token_ids, result.prompt_logprobs + output.logprobs
    return np.array([entry[token].logprob for token, entry in zip(tokens[1:], entries[1:], strict=True)])


def errors(tiny, llm, lengths=(37, 5)):
    """How far each log-probability of a few prompts and their outputs lies from the reference's."""
    found = []
    for result in run(llm, [random_prompt(n, n) for n in lengths], max_tokens=4, logprobs=0, prompt_logprobs=0):
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        found.append(logprobs_of(result) - tiny.logprobs(tokens)[np.arange(len(tokens) - 1), tokens[1:]])
    return np.abs(np.concatenate(found))
