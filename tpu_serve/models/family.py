"""The settings and the tensor names that model families have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, model_validator

from tpu_serve.layers.attention import Attention
from tpu_serve.layers.decoder import Block, Decoder, Embedding, Head
from tpu_serve.layers.feed_forward import Mlp, Moe, SoftmaxRouter
from tpu_serve.layers.norm import RmsNorm
from tpu_serve.layers.rope import Rope
from tpu_serve.sharding.rules import Heads, Rules, whole
from tpu_serve.sharding.specs import Stored, matrix, outputs, vector
from tpu_serve.validation import Count, Real

Positive = Annotated[Real, Field(gt=0)]


class Family(BaseModel):
    """Fields are those of config.json, in the spellings of transformers 4 and 5. No size has a default."""

    model_config = ConfigDict(frozen=True)

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    num_experts: Count = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Count
    rope_theta: Positive = Field(
        validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_theta"), "rope_theta")
    )
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False

    @abstractmethod
    def declare(self, rules: Rules) -> Decoder: ...

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def heads(self, rules: Rules) -> Heads:
        return rules.heads(self.num_attention_heads, self.kv_heads, self.head_size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for rope in filter(None, (self.rope_scaling, self.rope_parameters)):
            if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
                raise ValueError(f"rope scaling of type {kind!r} is not supported")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds the number of experts")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"rope cannot rotate heads of size {self.head_size}")
        return self

    def norm(self, module: str, width: int | None = None) -> RmsNorm:
        return RmsNorm(vector(outputs(whole(width or self.hidden_size), f"{module}.weight")), self.rms_norm_eps)

    def attention(self, rules: Rules, module: str, *, scale: float, qk_norm: bool = False) -> Attention:
        heads, hidden = self.heads(rules), whole(self.hidden_size)
        shares = {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}
        qkv_bias = vector(*(outputs(share, f"{module}.{name}.bias") for name, share in shares.items()))
        return Attention(
            qkv=matrix([outputs(share, f"{module}.{name}.weight") for name, share in shares.items()], hidden),
            output=matrix([outputs(hidden, f"{module}.o_proj.weight")], heads.queries),
            qkv_bias=qkv_bias if self.attention_bias else None,
            output_bias=vector(outputs(hidden, f"{module}.o_proj.bias")) if self.attention_bias else None,
            query_norm=self.norm(f"{module}.q_norm", self.head_size) if qk_norm else None,
            key_norm=self.norm(f"{module}.k_norm", self.head_size) if qk_norm else None,
            kv_heads=heads.kv_heads,
            head_dim=self.head_size,
            scale=scale,
        )

    def mlp(self, rules: Rules, module: str, width: int) -> Mlp:
        inner, hidden = rules.split(width), whole(self.hidden_size)
        return Mlp(
            gate_up=matrix([outputs(inner, f"{module}.{name}_proj.weight") for name in ("gate", "up")], hidden),
            down=matrix([outputs(hidden, f"{module}.down_proj.weight")], inner),
        )

    def router(self, *names: str, renormalize: bool) -> SoftmaxRouter:
        weight = matrix([outputs(whole(self.num_experts), *names)], whole(self.hidden_size), role="scores")
        return SoftmaxRouter(weight, self.num_experts_per_tok, renormalize)

    def moe(
        self, rules: Rules, module: str, width: int, router: SoftmaxRouter, fused: Sequence[tuple[str, str]] = ()
    ) -> Moe:
        """`fused` has the family's own names for all experts' gate and up, and down, beside those of transformers."""
        experts, inner = rules.experts(self.num_experts, width)
        hidden, each = whole(self.hidden_size), module + ".experts.{expert}"
        fused = [*fused, ("experts.gate_up_proj", "experts.down_proj")]
        gate_up = [
            outputs(inner, f"{each}.{name}_proj.weight", *(Stored(f"{module}.{both}", i, 2) for both, _ in fused))
            for i, name in enumerate(("gate", "up"))
        ]
        down = outputs(hidden, f"{each}.down_proj.weight", *(f"{module}.{name}" for _, name in fused))
        return Moe(router, matrix(gate_up, hidden, experts), matrix([down], inner, experts), self.num_experts)

    def decoder(
        self, rules: Rules, blocks: Sequence[Block], *, embedding_multiplier: float = 1.0, logits_divisor: float = 1.0
    ) -> Decoder:
        vocabulary, hidden = rules.vocabulary(self.vocab_size), whole(self.hidden_size)
        table = "model.embed_tokens.weight"
        head = outputs(vocabulary, "lm_head.weight", *([table] if self.tie_word_embeddings else []))
        return Decoder(
            Embedding(matrix([outputs(vocabulary, table)], hidden, role="embedding"), embedding_multiplier),
            tuple(blocks),
            Head(self.norm("model.norm"), matrix([head], hidden, role="scores"), self.vocab_size, logits_divisor),
            Rope(self.rope_theta, self.head_size),
        )
