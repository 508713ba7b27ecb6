"""Our kernels beside tpu-inference's, by the bundles that they execute. `compare` makes the environment, and runs this.

The figures come from the compiler's output. They are not times: a wait for a transfer counts as one bundle.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import compiler
import jax.numpy as jnp
import numpy as np
from tokamax._src.ops.experimental.gmm_v2.gmm_v2 import gmm_v2
from tpu_inference.kernels.ragged_paged_attention.v3 import kernel as rpa
from workloads import FORMATS, HEAD_DIM, QWEN3_30B, TOP_K, Attention, Experts, array, spread_lengths

from tpu_serve.operands.weight import FP8, Weight

CHIPS = ("v6e", "v7x")
ATTENTION = {
    "64 decodes at 1k": (spread_lengths(64, 1024), 1),
    "64 decodes at 4k": (spread_lengths(64, 4096), 1),
    "prefill 2k": (np.array([2048]), 2048),
    "prefill 2k after 6k": (np.array([8192]), 2048),
}
Case = tuple[str, Experts | Attention, Callable[[], compiler.Cost]]


def their_experts(work: Experts) -> compiler.Cost:
    """The two calls of `gmm_v2` alone. Other kernels gather their rows before, and combine them after."""

    def stack(ours: Weight) -> tuple[Any, Any]:
        return array(ours.values.shape[1:], work.form.dtype), ours.scales and array(ours.scales.shape[1:], jnp.float32)

    def run(rows: Any, gate_up: Any, down: Any, sizes: Any) -> Any:
        options = {"zero_initialize": False, "maybe_quantize_lhs": work.form.may_narrow}
        inner = gmm_v2(
            rows, gate_up[0], sizes, gate_up[1], fuse_act="silu", preferred_element_type=rows.dtype, **options
        )
        return gmm_v2(inner, down[0], sizes, down[1], **options)

    rows = array((work.rows, work.model.hidden), jnp.bfloat16)
    return compiler.measure(work.chip, run, rows, stack(work.gate_up), stack(work.down), work.sizes)


def their_attention(work: Attention) -> compiler.Cost:
    """Ragged paged attention v3, with its own choice of blocks, and the pages that tpu-inference gives it."""
    work = replace(work, page_size=256)
    sequences, dtype = len(work.lengths), jnp.dtype(work.kv_dtype)
    decodes = sequences if work.new_tokens == 1 else 0
    lists = work.batch.lengths, work.table.ravel(), work.batch.query_offsets
    queries = array((work.tokens, work.queries.size // (work.tokens * HEAD_DIM), HEAD_DIM), jnp.bfloat16)
    keys = array(work.keys.shape, dtype)
    pool = array(rpa.get_kv_cache_shape(work.pages, work.page_size, work.kv_heads, HEAD_DIM, dtype), dtype)
    scales = {"k_scale": 0.5, "v_scale": 0.5} if dtype.itemsize == 1 else {}
    run = partial(rpa.ragged_paged_attention, sm_scale=0.1, **scales)
    cases = np.array([decodes, decodes, sequences], np.int32)
    return compiler.measure(work.chip, run, queries, keys, keys, pool, *lists, cases, donated=(0, 3))


def cases() -> Iterator[Case]:
    model = QWEN3_30B
    for chip, form, rows in product(CHIPS, FORMATS, (32, 512, 8192)):
        experts = Experts(chip, model, FORMATS[form], rows * model.devices // TOP_K)
        yield f"experts, {chip}, {form}, {rows} rows", experts, partial(their_experts, experts)
    for chip, devices, form, title in product(CHIPS, (4, 1), ("bf16", "fp8"), ATTENTION):
        work = Attention(chip, model._replace(devices=devices), *ATTENTION[title], FP8 if form == "fp8" else "bfloat16")
        yield f"attention, {chip}, {work.kv_heads} KV heads, {form}, {title}", work, partial(their_attention, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match it")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    arguments, results = parser.parse_args(), {}
    print(f"{'':60}{'our bundles':>12}{'theirs':>12}{'ratio':>8}{'but for moves':>15}{'with empty ones':>17}")
    for name, work, theirs in cases():
        if re.search(arguments.pattern, name):
            own, other = work.measure().counts, theirs().counts
            results[name] = {"ours": asdict(own), "theirs": asdict(other)}
            ratios = f"{own.bundles / other.bundles:8.2f}{own.multiplying / other.multiplying:15.2f}"
            ratios += f"{own.scheduled / other.scheduled:17.2f}"
            print(f"{name:60}{own.bundles:12,}{other.bundles:12,}{ratios}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
