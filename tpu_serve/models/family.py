"""`Family`, the base of every model: the config fields, tensor names and building blocks that most have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from tpu_serve.layers.attention import Attention
from tpu_serve.layers.decoder import Decoder, DecoderLayer, Embedding, LmHead
from tpu_serve.layers.feed_forward import Mlp, Moe
from tpu_serve.layers.norm import RmsNorm
from tpu_serve.layers.rope import Rope
from tpu_serve.layers.stack import LayerStack
from tpu_serve.models.rope_settings import RopeSettings
from tpu_serve.models.weight_specs import cache_scales, matrix, projection, vector
from tpu_serve.operands.epilogue import SWIGLU
from tpu_serve.ops.attention import PagedAttention
from tpu_serve.ops.matmul import Matmul
from tpu_serve.sharding.rules import ShardingRules, replicated
from tpu_serve.validation import Positions, Positive, SmallCount, Width


class Family(BaseModel):
    """A model's config.json, as transformers 4 or 5 writes it, and the model that it describes.

    No size has a default, so a config that lacks one is refused rather than guessed at.
    """

    model_config = ConfigDict(frozen=True)
    model_type: ClassVar[str]
    prefix: ClassVar[str] = "model"
    rope_defaults: ClassVar[Mapping[str, Any]] = {}

    vocab_size: Width
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: SmallCount
    num_attention_heads: SmallCount
    num_key_value_heads: SmallCount | None = None
    head_dim: SmallCount | None = None
    max_position_embeddings: Positions
    rope: RopeSettings
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False

    @abstractmethod
    def declare(self, rules: ShardingRules) -> Decoder:
        """Builds the model, with a weight spec in place of each array."""

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings that the fields are read from. A multimodal family merges in its text_config here."""
        return config

    @property
    def unused(self) -> dict[str, str]:
        """Maps name patterns of tensors that the checkpoint may hold, but that are not loaded, to the reason."""
        return {}

    @property
    def context_length(self) -> int:
        """The longest context. Configs often switch YaRN on without raising max_position_embeddings to match."""
        stretched = (
            self.rope.original_max_position_embeddings * self.rope.factor if self.rope.rope_type == "yarn" else 0
        )
        return max(self.max_position_embeddings, int(stretched))

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def layers(self) -> list[str]:
        """The module name of each decoder layer."""
        return [f"{self.prefix}.layers.{index}" for index in range(self.num_hidden_layers)]

    @model_validator(mode="before")
    @classmethod
    def _read(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = cls.settings(config)
        return config | {"rope": {**cls.rope_defaults, **RopeSettings.gather(config)}}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if (rotated := int(self.head_size * self.rope.partial_rotary_factor)) % 2 or not rotated:
            raise ValueError(f"rope cannot rotate {rotated} features of a head")
        return self

    def norm(self, module: str, width: int | None = None) -> RmsNorm:
        return RmsNorm(vector(projection(replicated(width or self.hidden_size), f"{module}.weight")), self.rms_norm_eps)

    def layer(self, rules: ShardingRules, module: str, feed_forward: Mlp | Moe, **attention: Any) -> DecoderLayer:
        return DecoderLayer(
            self.norm(f"{module}.input_layernorm"),
            self.attention(rules, f"{module}.self_attn", **attention),
            self.norm(f"{module}.post_attention_layernorm"),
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
        """Declares grouped-query attention. If `output_bias` is false, attention_bias applies only to q, k and v."""
        heads = rules.heads(self.num_attention_heads, self.kv_heads, self.head_size)
        hidden = replicated(self.hidden_size)
        shards = {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}
        qkv = matrix([projection(shard, f"{module}.{name}.weight") for name, shard in shards.items()], hidden)
        qkv_bias = vector(*(projection(shard, f"{module}.{name}.bias") for name, shard in shards.items()))
        output = matrix([projection(hidden, f"{module}.o_proj.weight")], heads.queries)
        o_bias = vector(projection(hidden, f"{module}.o_proj.bias")) if output_bias else None
        scale, scales = (
            self.head_size**-0.5 if scale is None else scale,
            cache_scales(module, heads.keys, self.head_size),
        )
        return Attention(
            qkv=Matmul(qkv, "attention projections"),
            output=Matmul(output, "attention projections"),
            qkv_bias=qkv_bias if self.attention_bias else None,
            output_bias=o_bias if self.attention_bias else None,
            query_norm=self.norm(f"{module}.q_norm", self.head_size) if qk_norm else None,
            key_norm=self.norm(f"{module}.k_norm", self.head_size) if qk_norm else None,
            attend=PagedAttention(scales, heads.kv_heads, heads.group, self.head_size, scale),
            rope=self.rotary_embedding(),
        )

    def rotary_embedding(self) -> Rope:
        return self.rope.rope(self.head_size)

    def mlp(
        self, rules: ShardingRules, module: str, width: int | None = None, label: str = "dense feed-forward"
    ) -> Mlp:
        inner, hidden = rules.split(width or self.intermediate_size), replicated(self.hidden_size)
        gate_up = matrix([projection(inner, f"{module}.{name}_proj.weight") for name in ("gate", "up")], hidden)
        down = matrix([projection(hidden, f"{module}.down_proj.weight")], inner)
        return Mlp(Matmul(gate_up, label, SWIGLU), Matmul(down, label))

    def decoder(
        self,
        rules: ShardingRules,
        layers: Sequence[DecoderLayer],
        *,
        embedding_multiplier: float = 1.0,
        logits_divisor: float = 1.0,
    ) -> Decoder:
        vocabulary, hidden = rules.vocabulary(self.vocab_size), replicated(self.hidden_size)
        names = [f"{self.prefix}.embed_tokens.weight", "lm_head.weight"]
        # A model with tied embeddings may store its one table under either name.
        table, head = (
            projection(vocabulary, name, *[other] * self.tie_word_embeddings) for name, other in (names, names[::-1])
        )
        logits = Matmul(matrix([head], hidden, role="sensitive"), "head", out_dtype="float32")
        return Decoder(
            Embedding(matrix([table], hidden, role="embedding"), embedding_multiplier),
            LayerStack.of(layers),
            LmHead(self.norm(f"{self.prefix}.norm"), logits, self.vocab_size, logits_divisor),
        )
