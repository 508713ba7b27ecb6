"""`PlanReport`, a plan as users see it in `llm.plan` and `tpu-serve plan`, and its layout as text and as HTML."""

from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field
from html import escape
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tpu_serve.operands.weight import weights_in
from tpu_serve.ops.operation import Kernel
from tpu_serve.planning.memory import Memory, format_bytes, fullest, usable_bytes
from tpu_serve.planning.roofline import Bound, bounds
from tpu_serve.runner.plan import Plan

TERMINAL_WIDTH = 120
COLOURS = {"weights": "#4269d0", "KV cache": "#3ca951", "buffers": "#efb118", "scratch": "#ff725c"}  # as in `Memory`


@dataclass(frozen=True)
class Compiled:
    """What `plan --compile` found."""

    programs: int  # those that serve requests
    checks: int  # those of the self-check
    seconds: float
    kernels: list[str]
    bytes_per_device: Memory
    stages: list[Memory]


@dataclass(frozen=True, repr=False)
class PlanReport:
    """Its fields are public, and are the keys of `tpu-serve plan --json`."""

    fits: bool
    target: str
    tensor_parallel_size: int
    pipeline_partition: list[int]
    usable_bytes: int | None
    bytes_per_device: Memory  # on the fullest device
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
        return _as_text(self)

    def _repr_html_(self) -> str:
        return _as_html(self)


def describe(plan: Plan) -> PlanReport:
    stages, requested_length = (
        list(map(Memory.of, plan.stages)),
        plan.config.max_model_len or plan.family.context_length,
    )
    return PlanReport(
        fits=plan.fits,
        target=plan.hardware.name,
        tensor_parallel_size=plan.config.tensor_parallel_size,
        pipeline_partition=[len(stage.layers) for stage in plan.stages],
        usable_bytes=usable_bytes(plan.config, plan.hardware),
        bytes_per_device=fullest(stages),
        stages=stages,
        kv_cache_tokens=min(plan.cache_size.tokens, max(plan.cacheable_tokens, 0)),
        max_model_len=plan.cache_size.max_model_len if plan.fits else requested_length,
        max_num_seqs=plan.limits.sequences,
        block_size=plan.cache_size.block_size,
        kernels=_kernels(plan, with_weights=True) + _kernels(plan, with_weights=False),
        roofline_bounds=bounds(plan),
        notes=list(plan.notes),
    )


def summary(plan: Plan) -> str:
    """Returns the line that start-up logs."""
    memory, stages = fullest(list(map(Memory.of, plan.stages))), [len(stage.layers) for stage in plan.stages]
    devices = f"{len(stages) * plan.config.tensor_parallel_size} {plan.backend.platform} device(s)"
    if len(stages) > 1:
        devices += f", in stages of {', '.join(map(str, stages))} layers"
    arithmetic = [kernel.arithmetic for kernel in _kernels(plan, with_weights=True)]
    narrow = {each for each in arithmetic if not each.startswith(("bfloat16", "float32"))}
    return (
        f"Running {plan.backend} on {devices}: {', '.join(sorted(narrow or set(arithmetic)))}. "
        f"{'The fullest' if len(stages) > 1 else 'Each'} holds {format_bytes(memory.weights)} of weights and "
        f"{format_bytes(memory.kv_cache)} of KV cache ({plan.cache_size.tokens} tokens)."
    )


def _kernels(plan: Plan, with_weights: bool) -> list[Kernel]:
    """Returns the distinct kernels of the operations that have weights, or of those that have none."""
    operations = (operation for operation in plan.operations if bool(weights_in(operation)) == with_weights)
    return list(dict.fromkeys(row for operation in operations for row in operation.kernels(plan.backend, plan.config)))


class _Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    bars: list[Memory] | None = None


def _as_flags(changes: dict[str, Any]) -> str:
    def flag(name: str, value: Any) -> str:
        if value is None:
            return f"(without --{name})"
        return f"--{name} {','.join(map(str, value)) if isinstance(value, list) else value}"

    return " ".join(flag(name.replace("_", "-"), value) for name, value in changes.items())


def _as_text(report: PlanReport) -> str:
    def lines(table: _Table) -> Iterator[str]:
        yield f"{table.title}:"
        widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
        if sum(widths) + 2 * len(widths) > TERMINAL_WIDTH:  # print each row as a heading with its cells beneath
            for first, *rest in table.rows:
                yield f"  {first}"
                yield from (f"    {name}: {cell}" for name, cell in zip(table.header[1:], rest, strict=True))
            return
        for row in (table.header, *table.rows):
            yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()

    paragraphs = [_verdict(report), *map(lines, _tables(report)), report.notes]
    return "\n\n".join(filter(None, map("\n".join, paragraphs)))


def _as_html(report: PlanReport) -> str:
    scale = max(report.bytes_per_device.total, report.usable_bytes or 0)

    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{escape(text)}</{tag}>' for text in texts)

    def bar(memory: Memory) -> str:
        parts = "".join(
            f'<div title="{name}: {format_bytes(size)}" style="width:{size / scale:.2%};background:{colour}"></div>'
            for (name, colour), size in zip(COLOURS.items(), astuple(memory), strict=True)
        )
        return f'<td><div style="display:flex;width:20em;height:1em;background:#8883">{parts}</div></td>'

    def html(table: _Table) -> str:
        legend = " ".join(f'<span style="color:{colour}">&#9632;</span> {name}' for name, colour in COLOURS.items())
        rows = [cells("th", table.header) + (f"<td>{legend}</td>" if table.bars else "")]
        rows += [cells("td", row) + (bar(table.bars[i]) if table.bars else "") for i, row in enumerate(table.rows)]
        return f"<p><b>{escape(table.title)}</b></p><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    verdict, notes = ("<br>".join(map(escape, lines)) for lines in (_verdict(report), report.notes))
    return f"<div><p>{verdict}</p>{''.join(map(html, _tables(report)))}<p>{notes}</p></div>"


def _verdict(report: PlanReport) -> list[str]:
    layout: dict[str, Any] = {"tensor_parallel_size": report.tensor_parallel_size}
    if (stages := len(report.pipeline_partition)) > 1:
        layout |= {"pipeline_parallel_size": stages, "pipeline_partition": report.pipeline_partition}
    where = f"{report.target} with {_as_flags(layout)}"
    if not report.fits:
        others = [f"  {_as_flags(changes)}" for changes in report.alternatives]
        return [f"Does not fit {where}: {report.problem}.", *(["It would with any of:", *others] if others else [])]
    return [
        f"Fits {where}.",
        f"The KV cache holds {report.kv_cache_tokens:,} tokens in blocks of {report.block_size}, for up to "
        f"{report.max_num_seqs} sequences of up to {report.max_model_len:,} tokens.",
    ]


def _tables(report: PlanReport) -> Iterator[_Table]:
    def memory(title: str, stages: list[Memory]) -> _Table:
        spans = pairwise(accumulate(report.pipeline_partition, initial=0))
        rows = [
            [str(index), f"{start}-{stop - 1}", *map(format_bytes, (*astuple(stage), stage.total))]
            for index, ((start, stop), stage) in enumerate(zip(spans, stages, strict=True))
        ]
        return _Table(title, ["stage", "layers", *COLOURS, "total"], rows, stages)

    limit = f", which may use {format_bytes(report.usable_bytes)}" if report.usable_bytes else ""
    yield memory(f"Planned for each device{limit} (scratch is an upper estimate)", report.stages)
    if compiled := report.compiled:
        kernels = ", ".join(compiled.kernels) or "none"
        built = f"{compiled.programs} programs and {compiled.checks} checks in {compiled.seconds:.0f} s"
        title = f"By the compiler ({built}; Pallas kernels: {kernels})"
        yield memory(title, compiled.stages)
    by_kernel: dict[tuple[str, ...], list[str]] = {}
    for row in report.kernels:
        by_kernel.setdefault((row.kernel, row.arithmetic, row.reason), []).append(row.layer)
    rows = [[", ".join(layers), *rest] for rest, layers in by_kernel.items()]
    yield _Table("Kernels", ["layers", "kernel", "arithmetic", "why"], rows)
    if bounds := report.roofline_bounds:
        rows = [[bound.workload, f"{bound.tokens_per_second:,}", bound.limited_by] for bound in bounds]
        yield _Table("Roofline (upper bounds, not measurements)", ["workload", "tokens/s at most", "limited by"], rows)
