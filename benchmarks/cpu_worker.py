"""Runs one engine for cpu.py, in its own process: `cpu_worker.py ENGINE WEIGHTS MODEL THREADS`.

Each line of input is JSON with prompts and a number of steps. The reply has the seconds taken and the first prompt's
greedy tokens. With one step, the prompts' prefill is timed. With more, all but their last tokens are put in the KV
cache beforehand, so that every timed step is a decode.
"""

import copy
import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Prompts = tuple[tuple[int, ...], ...]
Timing = tuple[float, list[int]]


def timed(generate: Callable[[], list[int]]) -> Timing:
    start = time.perf_counter()
    tokens = generate()
    return time.perf_counter() - start, tokens


def tpu_serve(weights: str, model: str, threads: int) -> Callable[[Prompts, int], Timing]:
    """Times tpu-serve from request to text. The context must end on a block boundary to be in the prefix cache."""
    from tpu_serve import LLM, SamplingParams

    llm = LLM(model, quantization=weights if weights in ("int8", "fp8") else None, use_tqdm_on_load=False)

    def generate(prompts: Prompts, steps: int) -> list[int]:
        params = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": list(prompt)} for prompt in prompts], params, use_tqdm=False)
        cached = [result.num_cached_tokens for result in results]
        if steps != 2 and cached != [len(prompt) - 1 if steps > 1 else 0 for prompt in prompts]:
            sys.exit(f"The prefix cache held {cached} tokens of the prompts, so the timing would be false.")
        return results[0].outputs[0].token_ids

    def measure(prompts: Prompts, steps: int) -> Timing:
        if steps > 1:
            generate(prompts, 2)
        return timed(lambda: generate(prompts, steps))

    return measure


def llama_cpp(weights: str, model: str, threads: int) -> Callable[[Prompts, int], Timing]:
    """Times llama.cpp through its C API, with all sequences in one `llama_decode`.

    The first round of each workload tries several context settings, and later rounds use the fastest.
    """
    import llama_cpp as llama

    quiet = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(quiet, None)
    llama.llama_backend_init()
    loaded = llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))
    batch, fastest = llama.llama_batch_init(8192, 0, 1), {}

    def decode(context: Any, pieces: Any, start: int) -> list[int]:
        """Appends a piece of tokens to each sequence, and returns each sequence's greedy next token."""
        batch.n_tokens = 0
        for sequence, piece in enumerate(pieces):
            for offset, token in enumerate(piece):
                i, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[i], batch.pos[i], batch.logits[i] = token, start + offset, offset == len(piece) - 1
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if status := llama.llama_decode(context, batch):
            sys.exit(f"llama_decode failed with status {status}.")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(pieces), vocabulary)).argmax(1).tolist()

    def open_context(prompts: Prompts, steps: int, flash: bool, unified: bool) -> Callable[[Prompts], Timing]:
        settings, cached = llama.llama_context_default_params(), len(prompts[0]) - 1 if steps > 1 else 0
        settings.n_ctx = settings.n_batch = len(prompts) * -(-(len(prompts[0]) + steps) // 256) * 256
        settings.n_seq_max, settings.n_threads, settings.n_threads_batch = len(prompts), threads, threads
        settings.flash_attn_type, settings.kv_unified = flash, unified
        context = llama.llama_init_from_model(loaded, settings)
        if cached:
            decode(context, [prompt[:cached] for prompt in prompts], 0)

        def generate(prompts: Prompts) -> list[int]:
            llama.llama_memory_seq_rm(llama.llama_get_memory(context), -1, cached, -1)
            rows = [decode(context, [prompt[cached:] for prompt in prompts], cached)]
            for step in range(steps - 1):
                rows.append(decode(context, [[token] for token in rows[-1]], len(prompts[0]) + step))
            return [row[0] for row in rows]

        return lambda prompts: timed(lambda: generate(prompts))

    def measure(prompts: Prompts, steps: int) -> Timing:
        workload = len(prompts), len(prompts[0])
        if workload in fastest:
            return fastest[workload](prompts)
        caches = (False, True) if len(prompts) > 1 else (False,)
        contexts = [open_context(prompts, steps, flash, unified) for flash in (False, True) for unified in caches]
        timings = [context(prompts) for context in contexts]
        fastest[workload] = contexts[timings.index(min(timings))]
        return min(timings)

    measure.quiet = quiet  # llama.cpp keeps only a pointer to it
    return measure


def transformers(weights: str, model: str, threads: int) -> Callable[[Prompts, int], Timing]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)

    @functools.cache
    def context(prompts: Prompts) -> Any:
        return network(torch.tensor(prompts)[:, :-1], logits_to_keep=1).past_key_values

    def generate(tokens: torch.Tensor, cache: Any, steps: int) -> list[int]:
        generated = []
        for _ in range(steps):
            output = network(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            generated.append(int(tokens[0]))
        return generated

    def measure(prompts: Prompts, steps: int) -> Timing:
        tokens = torch.tensor(prompts)
        tokens, cache = (tokens, None) if steps == 1 else (tokens[:, -1:], copy.deepcopy(context(prompts)))
        return timed(lambda: generate(tokens, cache, steps))

    return measure


if __name__ == "__main__":
    engine, weights, model, threads = sys.argv[1:]
    load = {"tpu-serve": tpu_serve, "llama.cpp": llama_cpp, "transformers": transformers}[engine]
    measure = load(weights, model, int(threads))
    print("ready", flush=True)
    for line in sys.stdin:
        prompts, steps = json.loads(line)
        print(json.dumps(measure(tuple(map(tuple, prompts)), steps)), flush=True)
