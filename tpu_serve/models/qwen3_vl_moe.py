"""Qwen3-VL-MoE: Qwen3-MoE with a vision tower, and M-RoPE positions that have a time, a row and a column."""

import math
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from tpu_serve.layers.decoder import Decoder
from tpu_serve.layers.norm import LayerNorm
from tpu_serve.layers.rope import Rope, frequencies
from tpu_serve.layers.stack import LayerStack
from tpu_serve.layers.vision import Linear, Merger, PatchEmbedding, VisionBlock, VisionMlp, VisionTower
from tpu_serve.models.qwen3_moe import Qwen3Moe
from tpu_serve.models.weight_specs import Projection, TensorRef, matrix, projection, vector
from tpu_serve.ops.attention import FullAttention
from tpu_serve.ops.matmul import Matmul
from tpu_serve.sharding.rules import Shard, ShardingRules, replicated
from tpu_serve.validation import Integer, SmallCount, Width

VISION_THETA = 1e4


class VisionConfig(BaseModel):
    """config.json's vision_config, and the tower that it describes."""

    depth: SmallCount
    hidden_size: Width
    intermediate_size: Width
    num_heads: SmallCount
    out_hidden_size: Width
    num_position_embeddings: Width
    patch_size: SmallCount
    spatial_merge_size: SmallCount
    temporal_patch_size: SmallCount
    deepstack_visual_indexes: tuple[Integer, ...]
    in_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % (4 * self.num_heads) or math.sqrt(self.num_position_embeddings) % 1:
            raise ValueError("the vision tower needs heads of a multiple of 4, and a square of position embeddings")
        if list(self.deepstack_visual_indexes) != sorted(set(self.deepstack_visual_indexes) & set(range(self.depth))):
            raise ValueError("deepstack_visual_indexes must be blocks of the vision tower, in order")
        return self

    def declare(self, rules: ShardingRules, root: str) -> VisionTower:
        hidden, kernel = replicated(self.hidden_size), (3, self.temporal_patch_size, self.patch_size, self.patch_size)
        table = projection(replicated(self.num_position_embeddings), f"{root}.pos_embed.weight")
        embedding = PatchEmbedding(
            _linear(f"{root}.patch_embed.proj", hidden, replicated(math.prod(kernel)), kernel=kernel),
            matrix([table], hidden, role="embedding"),
            self.temporal_patch_size,
        )
        blocks = [self._block(rules, f"{root}.blocks.{index}") for index in range(self.depth)]
        deep = (f"{root}.deepstack_merger_list.{index}" for index in range(len(self.deepstack_visual_indexes)))
        mergers = [self._merger(rules, f"{root}.merger", False), *(self._merger(rules, name, True) for name in deep)]
        per_axis = tuple(frequencies(VISION_THETA, self.hidden_size // self.num_heads // 2))
        rope = Rope(per_axis * 2, axes=(0,) * len(per_axis) + (1,) * len(per_axis))
        taps = self.deepstack_visual_indexes
        return VisionTower(embedding, LayerStack.of(blocks), tuple(mergers), rope, taps, self.spatial_merge_size)

    def _block(self, rules: ShardingRules, module: str) -> VisionBlock:
        hidden, head_dim = replicated(self.hidden_size), self.hidden_size // self.num_heads
        heads = rules.split(self.hidden_size, head_dim)
        return VisionBlock(
            _norm(f"{module}.norm1", hidden),
            _linear(f"{module}.attn.qkv", heads, hidden, parts=3),
            FullAttention(),
            _linear(f"{module}.attn.proj", hidden, heads),
            _norm(f"{module}.norm2", hidden),
            _mlp(f"{module}.mlp", hidden, rules.split(self.intermediate_size), hidden, exact_gelu=False),
            head_dim,
        )

    def _merger(self, rules: ShardingRules, module: str, norm_merged: bool) -> Merger:
        merged = self.hidden_size * self.spatial_merge_size**2
        mlp = _mlp(module, replicated(merged), rules.split(merged), replicated(self.out_hidden_size), exact_gelu=True)
        return Merger(_norm(f"{module}.norm", replicated(merged if norm_merged else self.hidden_size)), mlp)


def _linear(module: str, shard: Shard, inputs: Shard, parts: int = 1, kernel: tuple[int, ...] | None = None) -> Linear:
    def each(leaf: str) -> list[Projection]:
        return [projection(shard, TensorRef(f"{module}.{leaf}", part, parts, kernel)) for part in range(parts)]

    matmul = Matmul(matrix(each("weight"), inputs, role="sensitive"), "vision tower")
    return Linear(matmul, vector(*each("bias")), is_row_parallel=bool(inputs.spans))


def _mlp(module: str, inputs: Shard, inner: Shard, out: Shard, exact_gelu: bool) -> VisionMlp:
    return VisionMlp(
        _linear(f"{module}.linear_fc1", inner, inputs), _linear(f"{module}.linear_fc2", out, inner), exact_gelu
    )


def _norm(module: str, shard: Shard) -> LayerNorm:
    return LayerNorm(vector(projection(shard, f"{module}.weight")), vector(projection(shard, f"{module}.bias")))


class Qwen3VlMoe(Qwen3Moe):
    model_type = "qwen3_vl_moe"
    prefix = "model.language_model"

    vision_config: VisionConfig
    image_token_id: Width
    video_token_id: Width

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(config.get("text_config"), dict):
            raise ValueError("text_config is missing")
        overrides = {"tie_word_embeddings": config.get("tie_word_embeddings", False), "norm_topk_prob": True}
        return config | config["text_config"] | overrides

    @model_validator(mode="after")
    def _check_vision(self) -> Self:
        if self.vision_config.out_hidden_size != self.hidden_size:
            raise ValueError("the vision tower's out_hidden_size is not the text's hidden_size")
        return self

    def declare(self, rules: ShardingRules) -> Decoder:
        return super().declare(rules).replace(vision=self.vision_config.declare(rules, "model.visual"))

    def rotary_embedding(self) -> Rope:
        """Frequencies go to time, row and column in turn, until a section is full. The rest go to time."""
        rope, sections = super().rotary_embedding(), self.rope.mrope_section
        return replace(rope, axes=tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(len(rope.frequencies))))
