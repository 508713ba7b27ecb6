"""A model with three kinds of cache, one of them unknown to the package, end to end against transformers.

Its layers take turns: attention with two KV heads, attention with three, and a recurrent token mixer that is defined
here. The planner, the scheduler and the batch learn of them only by asking the layers.
"""

import copy
import json
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from flax import struct
from safetensors.torch import save_file
from tiny import random_prompt, run

from tpu_serve.layers.stack import LayerStack
from tpu_serve.models import FAMILIES
from tpu_serve.models.dense import Llama
from tpu_serve.models.weight_specs import matrix, projection
from tpu_serve.ops.matmul import Matmul
from tpu_serve.scheduling.cache_manager import FullAttentionManager
from tpu_serve.sharding.mesh import sharded
from tpu_serve.sharding.rules import replicated

EXACT, HIDDEN, HEAD_DIM, SEQUENCES = 1e-4, 96, 16, 4
PROMPTS = [random_prompt(length, length) for length in (37, 5, 22, 30, 11)]


class StateManager(FullAttentionManager):
    """Gives each sequence one block, however long it is. It keeps no snapshots, so no prefix can be reused."""

    def __init__(self, sequences):
        super().__init__(sequences, 2**30)

    def cache_blocks(self, sequence, first, hashes):
        pass


@dataclass(frozen=True)
class LastInputSpec:
    def abstract(self, mesh, layers, size, dtype, backend):
        return sharded(mesh, (layers, size.max_sequences, HIDDEN), dtype)

    def table_entries(self, size):
        return 1

    def manager(self, size):
        return StateManager(size.max_sequences)


class TokenShift(struct.PyTreeNode):
    """Each token gets a projection of the previous token's input, so a sequence's state is its last input."""

    output: Matmul
    cache_spec = LastInputSpec()

    def prepare(self, cache, batch, block_table, positions, backend):
        return batch, block_table[batch.slots, 0, 0], *batch.locate(len(positions))

    def __call__(self, x, cache, layer, prepared, context):
        batch, blocks, sequence, position = prepared
        continues = (jnp.arange(len(x)) == batch.query_offsets[sequence])[:, None]
        previous = jnp.where(continues, cache[layer, blocks[sequence]], jnp.roll(x, 1, axis=0))
        blocks = jnp.where(batch.lengths > 0, blocks, cache.shape[1])
        cache = cache.at[layer, blocks].set(x[batch.query_offsets[1:] - 1], mode="drop")
        return self.output(jnp.where(position[:, None] > 0, previous, 0), context), cache


class Hybrid(Llama):
    kinds: str

    def declare(self, rules):
        decoder = super().declare(rules)
        wide = Llama.declare(self.model_copy(update=dict(num_key_value_heads=3)), rules)
        layers = decoder.stack.layers
        for index, (kind, module) in enumerate(zip(self.kinds, self.layers, strict=True)):
            if kind == "3":
                layers[index] = wide.stack.layers[index]
            elif kind == "s":
                weight = matrix([projection(replicated(HIDDEN), f"{module}.self_attn.weight")], replicated(HIDDEN))
                layers[index] = layers[index].replace(mixer=TokenShift(Matmul(weight, "token shift")))
        return decoder.replace(stack=LayerStack.of(layers))


class TorchTokenShift(torch.nn.Linear):
    def forward(self, hidden_states, **_):
        return super().forward(torch.nn.functional.pad(hidden_states, (0, 0, 1, -1))), None


def write(folder, kinds):
    model = tiny.write(folder, "llama", num_hidden_layers=len(kinds))
    config = copy.deepcopy(model.reference.config)
    config.num_key_value_heads = 3
    for index, (kind, layer) in enumerate(zip(kinds, model.reference.model.layers, strict=True)):
        if kind != "2":
            shift = kind == "s"
            layer.self_attn = TorchTokenShift(HIDDEN, HIDDEN, False) if shift else type(layer.self_attn)(config, index)
    save_file(model.reference.state_dict(), folder / "hybrid")
    (folder / "hybrid").replace(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | dict(architectures=["Hybrid"], kinds=kinds)))
    return model


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "Hybrid", Hybrid)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write(tmp_path_factory.mktemp("hybrid"), "23s23s")


def assert_matches(model, results):
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        want = model.logprobs(prompt + output.token_ids)[len(prompt) - 1 : -1]
        assert output.token_ids == want.argmax(1).tolist()
        got = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
        np.testing.assert_allclose(got, want.max(1), atol=EXACT)


def test_all_kinds_share_the_memory_and_survive_preemption(hybrid):
    per_token, states = 2 * (2 + 3) * 2 * HEAD_DIM * 4, 2 * SEQUENCES * HIDDEN * 4
    memory = 80 * per_token + states
    llm = hybrid.llm(max_model_len=64, block_size=4, kv_cache_memory_bytes=memory, async_scheduling=True)
    assert (llm.plan.kv_cache_tokens, llm.plan.bytes_per_device.kv_cache) == (80, memory)
    assert "token shift" in [row.layer for row in llm.plan.kernels]

    results = run(llm, PROMPTS * 2, max_tokens=20, logprobs=0)
    assert_matches(hybrid, results)
    scheduler = llm._engine.scheduler
    assert len(scheduler.managers) == 3 and scheduler.preemptions and scheduler.cache_usage == 0
    (again,) = run(llm, PROMPTS[-1:])
    assert again.num_cached_tokens == 0  # the attention layers have that prefix, but the recurrent ones do not


def test_a_prefix_is_reused_when_every_kind_has_it(tmp_path):
    model = write(tmp_path, "2323")
    llm = model.llm(block_size=4)
    results = [run(llm, [PROMPTS[0]], logprobs=0)[0] for _ in range(2)]
    assert_matches(model, results)
    assert [result.num_cached_tokens for result in results] == [0, 36]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [dict(pipeline_partition=[1, 4, 1], tensor_parallel_size=2, block_size=1), dict(kernels="pallas")],
    ids=["stages that each have only some of the kinds", "the TPU kernels"],
)
def test_other_layouts(hybrid, settings):
    assert_matches(hybrid, run(hybrid.llm(**settings), PROMPTS[:3], logprobs=0))
