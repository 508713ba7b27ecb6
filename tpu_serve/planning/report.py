"""A plan as users read it: `llm.plan`, and the output of `tpu-serve plan`. Its fields are public."""

from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field
from html import escape
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax

from tpu_serve.checkpoint.loading import Stack
from tpu_serve.checkpoint.sources import MatrixSource
from tpu_serve.planning.budget import usable_bytes
from tpu_serve.planning.roofline import Bound, bounds
from tpu_serve.runner.plan import Plan, Stage
from tpu_serve.sharding.mesh import bytes_per_device, local_part


@dataclass(frozen=True)
class Memory:
    """The bytes on one device."""

    weights: int
    kv_cache: int
    buffers: int  # for penalties, grammar masks and image features
    scratch: int

    @classmethod
    def of(cls, stage: Stage) -> "Memory":
        parts = (stage.weights, stage.state.pool, (stage.state.sampler, stage.state.features))
        weights, kv_cache, buffers = map(bytes_per_device, parts)
        return cls(weights, kv_cache, buffers, stage.scratch_bytes)

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.buffers + self.scratch


@dataclass(frozen=True)
class Kernel:
    layer: str
    kernel: str
    arithmetic: str
    reason: str


@dataclass(frozen=True)
class Compiled:
    programs: int  # that serve
    checks: int  # programs besides, for the self-check
    seconds: float
    kernels: list[str]
    bytes_per_device: Memory
    stages: list[Memory]


@dataclass(frozen=True, repr=False)
class PlanReport:
    fits: bool
    target: str
    tensor_parallel_size: int
    pipeline_partition: list[int]
    usable_bytes: int | None
    bytes_per_device: Memory  # of the fullest
    stages: list[Memory]
    kv_cache_tokens: int
    max_model_len: int
    max_num_seqs: int
    block_size: int
    kernels: list[Kernel]
    roofline_bounds: list[Bound]
    notes: list[str]
    problem: str | None = None
    alternatives: list[dict[str, Any]] = field(default_factory=list)
    compiled: Compiled | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "compiled" or value}

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def fullest(stages: list[Memory]) -> Memory:
    return max(stages, key=lambda memory: memory.total)


# By a field on the way from the model to a matrix. The first that is found counts.
KINDS = {
    "vision": "vision tower",
    "head": "head",
    "attention": "attention projections",
    "router": "router",
    "shared": "shared experts",
    "feed_forward": "dense feed-forward",
}
MAKERS = {"pallas": "Pallas", "triton": "Pallas Triton", "native": "native", "xla": "XLA"}


def describe(plan: Plan) -> PlanReport:
    stages = list(map(Memory.of, plan.stages))
    return PlanReport(
        fits=plan.fits,
        target=plan.hardware.name,
        tensor_parallel_size=plan.config.tensor_parallel_size,
        pipeline_partition=[len(stage.layers) for stage in plan.stages],
        usable_bytes=usable_bytes(plan.config, plan.hardware),
        bytes_per_device=fullest(stages),
        stages=stages,
        kv_cache_tokens=min(plan.cache_size.tokens, max(plan.room, 0)),
        max_model_len=plan.cache_size.max_model_len
        if plan.fits
        else plan.config.max_model_len or plan.family.context_length,
        max_num_seqs=plan.limits.sequences,
        block_size=plan.cache_size.block_size,
        kernels=list(dict.fromkeys([*_matmuls(plan), *_attention(plan)])),
        roofline_bounds=bounds(plan),
        notes=list(plan.notes),
    )


def summary(plan: Plan) -> str:
    memory, stages = fullest(list(map(Memory.of, plan.stages))), [len(stage.layers) for stage in plan.stages]
    devices = f"{len(stages) * plan.config.tensor_parallel_size} {plan.backend.platform} device(s)"
    if len(stages) > 1:
        devices += f", in stages of {', '.join(map(str, stages))} layers"
    arithmetic = [kernel.arithmetic for kernel in _matmuls(plan)]
    narrow = {each for each in arithmetic if not each.startswith(("bfloat16", "float32"))}
    return (
        f"Running {plan.backend} on {devices}: {', '.join(sorted(narrow or set(arithmetic)))}. "
        f"{'The fullest' if len(stages) > 1 else 'Each'} holds {in_units(memory.weights)} of weights and "
        f"{in_units(memory.kv_cache)} of KV cache ({plan.cache_size.tokens} tokens)."
    )


def _matmuls(plan: Plan) -> Iterator[Kernel]:
    def first_layer(stack: Stack) -> object:
        return stack.layers[0]

    for stage in plan.stages:
        for path, source in jax.tree.leaves_with_path(jax.tree.map(first_layer, stage.stacks)):
            if isinstance(source, MatrixSource) and source.spec.role != "embedding":
                fields, storage = (
                    {getattr(key, "name", None) for key in path},
                    jax.tree.map(local_part, source.abstract(stage.mesh, 1)),
                )
                kind = "experts" if source.spec.experts else next(KINDS[name] for name in KINDS if name in fields)
                blocks = f" in blocks of {storage.inputs // storage.blocks}" if storage.blocks > 1 else ""
                activations = storage.scheme.dtype if storage.scheme.quantize_activations else plan.dtype
                arithmetic = f"{storage.scheme.dtype} weights{blocks} by {activations} activations"
                name = (
                    "routed_experts" if source.spec.experts and plan.backend.kernels == "pallas" else "grouped_matmul"
                )
                yield Kernel(kind, f"{MAKERS[plan.backend.kernels]} {name}", arithmetic, storage.scheme.reason)


def _attention(plan: Plan) -> Iterator[Kernel]:
    kernel = f"{MAKERS[plan.backend.kernels]} paged_attention" + ", write_kv" * (plan.backend.kernels == "pallas")
    reason = "the cache follows dtype" if plan.config.kv_cache_dtype == "auto" else "kv_cache_dtype is set"
    yield Kernel("attention", kernel, f"{plan.config.cached_dtype} cache by {plan.dtype} queries", reason)
    if plan.image_config:
        yield Kernel("vision attention", "XLA full_attention", plan.dtype, "it has no kernel of its own")


WIDTH = 120
PARTS = {"weights": "#4269d0", "KV cache": "#3ca951", "buffers": "#efb118", "scratch": "#ff725c"}


class _Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    bars: "list[Memory] | None" = None


def in_units(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 10**8 else f"{size / 1e6:.1f} MB" if size >= 10**6 else f"{size} B"


def as_flags(changes: dict[str, Any]) -> str:
    def flag(name: str, value: Any) -> str:
        if value is None:
            return f"(without --{name})"
        return f"--{name} {','.join(map(str, value)) if isinstance(value, list) else value}"

    return " ".join(flag(name.replace("_", "-"), value) for name, value in changes.items())


def as_text(report: "PlanReport") -> str:
    def lines(table: _Table) -> Iterator[str]:
        yield f"{table.title}:"
        widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
        if sum(widths) + 2 * len(widths) > WIDTH:  # then a row is a heading, with the rest beneath it
            for first, *rest in table.rows:
                yield f"  {first}"
                yield from (f"    {name}: {cell}" for name, cell in zip(table.header[1:], rest, strict=True))
            return
        for row in (table.header, *table.rows):
            yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()

    paragraphs = [_verdict(report), *map(lines, _tables(report)), report.notes]
    return "\n\n".join(filter(None, map("\n".join, paragraphs)))


def as_html(report: "PlanReport") -> str:
    scale = max(report.bytes_per_device.total, report.usable_bytes or 0)

    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{escape(text)}</{tag}>' for text in texts)

    def bar(memory: "Memory") -> str:
        parts = "".join(
            f'<div title="{name}: {in_units(size)}" style="width:{size / scale:.2%};background:{colour}"></div>'
            for (name, colour), size in zip(PARTS.items(), astuple(memory), strict=True)
        )
        return f'<td><div style="display:flex;width:20em;height:1em;background:#8883">{parts}</div></td>'

    def html(table: _Table) -> str:
        legend = " ".join(f'<span style="color:{colour}">&#9632;</span> {name}' for name, colour in PARTS.items())
        rows = [cells("th", table.header) + (f"<td>{legend}</td>" if table.bars else "")]
        rows += [cells("td", row) + (bar(table.bars[i]) if table.bars else "") for i, row in enumerate(table.rows)]
        return f"<p><b>{escape(table.title)}</b></p><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    verdict, notes = ("<br>".join(map(escape, lines)) for lines in (_verdict(report), report.notes))
    return f"<div><p>{verdict}</p>{''.join(map(html, _tables(report)))}<p>{notes}</p></div>"


def _verdict(report: "PlanReport") -> list[str]:
    layout: dict[str, Any] = {"tensor_parallel_size": report.tensor_parallel_size}
    if (stages := len(report.pipeline_partition)) > 1:
        layout |= {"pipeline_parallel_size": stages, "pipeline_partition": report.pipeline_partition}
    where = f"{report.target} with {as_flags(layout)}"
    if not report.fits:
        others = [f"  {as_flags(changes)}" for changes in report.alternatives]
        return [f"Does not fit {where}: {report.problem}.", *(["It would with any of:", *others] if others else [])]
    return [
        f"Fits {where}.",
        f"The KV cache holds {report.kv_cache_tokens:,} tokens in pages of {report.block_size}, for up to "
        f"{report.max_num_seqs} sequences of up to {report.max_model_len:,} tokens.",
    ]


def _tables(report: "PlanReport") -> Iterator[_Table]:
    def memory(title: str, stages: "list[Memory]") -> _Table:
        spans = pairwise(accumulate(report.pipeline_partition, initial=0))
        rows = [
            [str(index), f"{start}-{stop - 1}", *map(in_units, (*astuple(stage), stage.total))]
            for index, ((start, stop), stage) in enumerate(zip(spans, stages, strict=True))
        ]
        return _Table(title, ["stage", "layers", *PARTS, "total"], rows, stages)

    limit = f", which may use {in_units(report.usable_bytes)}" if report.usable_bytes else ""
    yield memory(f"Planned for each device{limit} (scratch is an upper estimate)", report.stages)
    if compiled := report.compiled:
        kernels = ", ".join(compiled.kernels) or "none"
        built = f"{compiled.programs} programs and {compiled.checks} checks in {compiled.seconds:.0f} s"
        title = f"By the compiler ({built}; Pallas kernels: {kernels})"
        yield memory(title, compiled.stages)
    alike: dict[tuple[str, ...], list[str]] = {}
    for row in report.kernels:
        alike.setdefault((row.kernel, row.arithmetic, row.reason), []).append(row.layer)
    rows = [[", ".join(layers), *rest] for rest, layers in alike.items()]
    yield _Table("Kernels", ["layers", "kernel", "arithmetic", "why"], rows)
    if bounds := report.roofline_bounds:
        rows = [[bound.workload, f"{bound.tokens_per_second:,}", bound.limited_by] for bound in bounds]
        yield _Table("Roofline (upper bounds, not measurements)", ["workload", "tokens/s at most", "limited by"], rows)
