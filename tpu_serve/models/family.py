"""The settings and the tensor names that model families have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from tpu_serve.layers.attention import Attention
from tpu_serve.layers.decoder import Block, Decoder, Embedding, Head
from tpu_serve.layers.feed_forward import Mlp, Moe
from tpu_serve.layers.norm import RmsNorm
from tpu_serve.models.rope_settings import RopeSettings
from tpu_serve.models.weight_specs import cache_scales, matrix, projection, vector
from tpu_serve.sharding.rules import Heads, ShardingRules, whole
from tpu_serve.validation import Few, Positions, Positive, Width


class Family(BaseModel):
    """Fields are those of config.json, in the spellings of transformers 4 and 5. No size has a default."""

    model_config = ConfigDict(frozen=True)
    model_type: ClassVar[str]
    prefix: ClassVar[str] = "model"
    defaults: ClassVar[Mapping[str, Any]] = {}  # of rope settings

    vocab_size: Width
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Few
    num_attention_heads: Few
    num_key_value_heads: Few | None = None
    head_dim: Few | None = None
    max_position_embeddings: Positions
    rope: RopeSettings
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False

    @abstractmethod
    def declare(self, rules: ShardingRules) -> Decoder: ...

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The part of config.json that the fields come from."""
        return config

    @property
    def unused(self) -> dict[str, str]:
        """Why tensors with these patterns in their names are not needed."""
        return {}

    @property
    def context_length(self) -> int:
        """YaRN is often switched on in a config without max_position_embeddings being raised."""
        stretched = (
            self.rope.original_max_position_embeddings * self.rope.factor if self.rope.rope_type == "yarn" else 0
        )
        return max(self.max_position_embeddings, int(stretched))

    @property
    def rows_per_token(self) -> int:
        """Through the feed-forward layer."""
        return 1

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def layers(self) -> list[str]:
        return [f"{self.prefix}.layers.{index}" for index in range(self.num_hidden_layers)]

    def heads(self, rules: ShardingRules) -> Heads:
        return rules.heads(self.num_attention_heads, self.kv_heads, self.head_size)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = cls.settings(config)
        return config | {"rope": {**cls.defaults, **RopeSettings.gather(config)}}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if (rotated := int(self.head_size * self.rope.partial_rotary_factor)) % 2 or not rotated:
            raise ValueError(f"rope cannot rotate {rotated} features of a head")
        return self

    def norm(self, module: str, width: int | None = None) -> RmsNorm:
        return RmsNorm(vector(projection(whole(width or self.hidden_size), f"{module}.weight")), self.rms_norm_eps)

    def block(self, rules: ShardingRules, layer: str, feed_forward: Mlp | Moe, **attention: Any) -> Block:
        return Block(
            self.norm(f"{layer}.input_layernorm"),
            self.attention(rules, f"{layer}.self_attn", **attention),
            self.norm(f"{layer}.post_attention_layernorm"),
            feed_forward,
        )

    def attention(
        self,
        rules: ShardingRules,
        module: str,
        *,
        scale: float | None = None,
        qk_norm: bool = False,
        output_bias: bool = True,
    ) -> Attention:
        """Without `output_bias`, attention_bias is for q, k and v only."""
        heads, hidden = self.heads(rules), whole(self.hidden_size)
        shards = {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}
        qkv_bias = vector(*(projection(shard, f"{module}.{name}.bias") for name, shard in shards.items()))
        return Attention(
            qkv=matrix([projection(shard, f"{module}.{name}.weight") for name, shard in shards.items()], hidden),
            output=matrix([projection(hidden, f"{module}.o_proj.weight")], heads.queries),
            qkv_bias=qkv_bias if self.attention_bias else None,
            output_bias=vector(projection(hidden, f"{module}.o_proj.bias"))
            if self.attention_bias and output_bias
            else None,
            query_norm=self.norm(f"{module}.q_norm", self.head_size) if qk_norm else None,
            key_norm=self.norm(f"{module}.k_norm", self.head_size) if qk_norm else None,
            cache_scales=cache_scales(module, heads.keys, self.head_size),
            kv_heads=heads.kv_heads,
            head_dim=self.head_size,
            scale=self.head_size**-0.5 if scale is None else scale,
        )

    def mlp(self, rules: ShardingRules, module: str, width: int | None = None) -> Mlp:
        inner, hidden = rules.split(width or self.intermediate_size), whole(self.hidden_size)
        return Mlp(
            gate_up=matrix([projection(inner, f"{module}.{name}_proj.weight") for name in ("gate", "up")], hidden),
            down=matrix([projection(hidden, f"{module}.down_proj.weight")], inner),
        )

    def decoder(
        self,
        rules: ShardingRules,
        blocks: Sequence[Block],
        *,
        embedding_multiplier: float = 1.0,
        logits_divisor: float = 1.0,
    ) -> Decoder:
        vocabulary, hidden = rules.vocabulary(self.vocab_size), whole(self.hidden_size)
        names = [f"{self.prefix}.embed_tokens.weight", "lm_head.weight"]
        # A tied model may store its one table under either name.
        table, head = (
            projection(vocabulary, own, *[other] * self.tie_word_embeddings) for own, other in (names, names[::-1])
        )
        norm = self.norm(f"{self.prefix}.norm")
        return Decoder(
            Embedding(matrix([table], hidden, role="embedding"), embedding_multiplier),
            tuple(blocks),
            Head(norm, matrix([head], hidden, role="sensitive"), self.vocab_size, logits_divisor),
            self.rope.rope(self.head_size),
        )
