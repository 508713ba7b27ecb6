"""`Batch`, a step's inputs, and how the scheduler's chunks are packed into the one buffer that goes to the devices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int32

from tpu_serve.operands.ragged import BlockTable, RaggedBatch
from tpu_serve.runner.plan import Plan
from tpu_serve.runner.sampling import METADATA_DTYPES, NO_TOKEN, PrecedingDrafts, SamplingMetadata, last_sampled_by
from tpu_serve.scheduling.cache_manager import TableUpdate
from tpu_serve.scheduling.sequence import Chunk

NO_SLOT = 2**30  # pads a list of table entries; it is out of range, so the write drops it
SPARE_TABLE_ENTRIES = 32  # a batch has room for this many, besides those for the blocks that its own tokens fill

TableEntries = Int32[Any, "entries 3"]  # changes to a block table, each as a slot, an index in its row, and a block
ImageSpans = Sequence[tuple[int, Float[np.ndarray, "levels tokens hidden"]]]  # embeddings, by their first token's row


class LogitsMetadata(NamedTuple):
    """Which rows of the token axis need logits, and what for: to sample a token, or for a prompt's logprobs."""

    sample_count: Int32[Array, ""]
    sample_rows: Int32[Array, " samples"]
    sampling: SamplingMetadata
    preceding_drafts: PrecedingDrafts | None
    prompt_count: Int32[Array, ""]
    prompt_rows: Int32[Array, " tokens"]
    prompt_targets: Int32[Array, " tokens"]  # the prompt token that follows each of those rows
    prompt_top_counts: Int32[Array, " tokens"]  # how many of the most likely tokens to report with it


class Batch(NamedTuple):
    tokens: Int32[Array, " tokens"]
    ragged: RaggedBatch
    table_entries: tuple[TableEntries, ...]  # for each of `Plan.cache_specs`
    is_image: Int32[Array, " tokens"] | None
    position_shifts: Int32[Array, "tokens 3"] | None  # how far each M-RoPE coordinate is from the token's position
    logits_metadata: Int32[Array, " size"]  # still packed, since the step only passes it on to the LM head


def table_entries(updates: Sequence[TableUpdate]) -> list[tuple[int, int, int]]:
    return [(slot, index, block) for slot, first, blocks in updates for index, block in enumerate(blocks, first)]


def write_entries(out: TableEntries, entries: Sequence[tuple[int, int, int]]) -> None:
    """Fills a buffer with entries, and pads the rest of it."""
    out[:, 0] = NO_SLOT
    if entries:
        out[: len(entries)] = entries


def update_table(table: BlockTable, entries: TableEntries) -> BlockTable:
    return table.at[entries[:, 0], 0, entries[:, 1]].set(entries[:, 2], mode="drop")


def prompt_logprob_positions(chunks: Sequence[Chunk[Any]]) -> list[tuple[int, range]]:
    """Lists the chunks that owe prompt logprobs, as each one's index and the positions whose logits are needed."""
    scored = []
    for index, (sequence, start, end, _, _, _) in enumerate(chunks):
        if start < sequence.prompt_length and (pending_logprobs := sequence.pending_logprobs):
            scored.append((index, range(max(pending_logprobs.start, start), min(pending_logprobs.stop, end))))
    return [(index, positions) for index, positions in scored if positions]


class _Layout(ABC):
    """The places of a tuple of arrays in one flat int32 buffer, which takes a single transfer to a device."""

    @abstractmethod
    def fields(self) -> Any:
        """Returns the tuple, with abstract arrays."""

    @cached_property
    def _flat(self) -> tuple[list[jax.ShapeDtypeStruct], Any]:
        return jax.tree.flatten(self.fields())

    @cached_property
    def size(self) -> int:
        return sum(field.size for field in self._flat[0])

    def unpack(self, buffer: Any) -> Any:
        """Returns the tuple in a buffer: as writable views on the host, and as traced slices inside a program."""
        fields, structure = self._flat
        views, start = [], 0
        for field in fields:
            views.append(buffer[start : start + field.size].view(field.dtype).reshape(field.shape))
            start += field.size
        return jax.tree.unflatten(structure, views)


@dataclass(frozen=True)
class LogitsLayout(_Layout):
    """The layout of `LogitsMetadata`. It is the same for every bucket."""

    plan: Plan

    def fields(self) -> LogitsMetadata:
        limits = self.plan.limits
        sampling = SamplingMetadata(*(_field(limits.samples, dtype=dtype) for dtype in METADATA_DTYPES))
        drafts = _field(limits.samples, limits.draft_tokens) if limits.draft_tokens else None
        return LogitsMetadata(
            _field(), _field(limits.samples), sampling, drafts, _field(), *[_field(limits.tokens)] * 3
        )

    def pack_into(self, buffer: Any, chunks: Sequence[Chunk[Any]], batch: Batch) -> None:
        """Packs by columns where it can, since numpy is slow to assign single elements."""
        metadata, offsets = self.unpack(buffer), np.asarray(batch.ragged.query_offsets)
        indexes = [index for index, chunk in enumerate(chunks) if chunk.do_sample]
        sampled = [chunks[index] for index in indexes]
        settings = b"".join([chunk.sequence.sampling_row for chunk in sampled])
        table = np.frombuffer(settings, np.int32).reshape(-1, len(METADATA_DTYPES))
        rows = offsets[1:][indexes] - 1
        positions = np.array([chunk.end - chunk.sequence.prompt_length for chunk in sampled], int)
        if metadata.preceding_drafts is not None:  # a chunk with n drafted tokens samples at its last n + 1 rows
            drafted = np.array([len(chunk.draft) for chunk in sampled], int)
            owner = np.arange(len(table)).repeat(1 + drafted)
            depth = np.arange(len(owner)) - owner.searchsorted(owner)  # how many drafted tokens each row has seen
            table, rows, positions = table[owner], (rows - drafted)[owner] + depth, positions[owner] + depth
            back = np.arange(self.plan.limits.draft_tokens)
            before = batch.tokens.take(rows[:, None] - back, mode="clip")
            metadata.preceding_drafts[: len(table)] = np.where(back < depth[:, None], before, NO_TOKEN)
        metadata.sample_count[...], metadata.sample_rows[: len(table)] = len(table), rows
        for column, values in zip(metadata.sampling, table.T, strict=True):
            column.view(np.int32)[: len(table)] = values
        metadata.sampling.position[: len(table)] = positions

        count = 0
        for index, scored in prompt_logprob_positions(chunks):
            sequence, span = chunks[index].sequence, slice(count, count := count + len(scored))
            metadata.prompt_rows[span] = offsets[index] - chunks[index].start + np.array(scored)
            metadata.prompt_targets[span] = sequence.tokens[scored.start + 1 : scored.stop + 1]
            metadata.prompt_top_counts[span] = sequence.top_prompt_logprobs
        metadata.prompt_count[...] = count


@dataclass(frozen=True)
class BatchLayout(_Layout):
    """The layout of a `Batch` whose token axis is padded to `bucket`."""

    plan: Plan
    bucket: int

    @cached_property
    def logits(self) -> LogitsLayout:
        return LogitsLayout(self.plan)

    @property
    def table_capacity(self) -> int:
        """How many entries of each block table the batch can change. The runner sends any others ahead of it."""
        return SPARE_TABLE_ENTRIES + self.bucket // self.plan.cache_size.block_size

    def fields(self) -> Batch:
        tokens, sequences = _field(self.bucket), min(self.bucket, self.plan.limits.step_sequences)
        ragged = RaggedBatch(_field(sequences + 1), _field(sequences), _field(sequences))
        entries = (_field(self.table_capacity, 3),) * len(self.plan.cache_specs)
        is_image, shifts = (tokens, _field(self.bucket, 3)) if self.plan.image_config else (None, None)
        return Batch(tokens, ragged, entries, is_image, shifts, _field(self.logits.size))

    def pack(
        self, chunks: Sequence[Chunk[Any]], entries: Sequence[Sequence[tuple[int, int, int]]], images: ImageSpans
    ) -> Int32[np.ndarray, " size"]:
        buffer = np.zeros(self.size, np.int32)
        batch, count = self.unpack(buffer), len(chunks)
        tokens, offsets, lengths, slots = list[int](), [0], [], []
        for sequence, start, end, _, _, draft in chunks:
            # With async scheduling, a decode's input token may still be on the devices. A placeholder stands for it.
            tokens += sequence.tokens[start:end] or [last_sampled_by(sequence.slot)]
            tokens += draft
            offsets.append(len(tokens))
            lengths.append(end + len(draft))
            slots.append(sequence.slot)
        batch.tokens[: len(tokens)] = tokens
        batch.ragged.query_offsets[: count + 1], batch.ragged.query_offsets[count:] = offsets, len(tokens)
        batch.ragged.lengths[:count], batch.ragged.slots[:count] = lengths, slots
        for out, changed in zip(batch.table_entries, entries, strict=True):
            write_entries(out, changed)
        self.logits.pack_into(batch.logits_metadata, chunks, batch)
        if batch.is_image is not None:
            for chunk, offset, length in zip(chunks, offsets, lengths, strict=False):
                if (shifts := chunk.sequence.position_shifts) is not None:
                    rows = shifts.take(range(chunk.start, length), axis=0, mode="clip")
                    batch.position_shifts[offset:][: len(rows)] = rows
            for first, embeddings in images:
                batch.is_image[first:][: embeddings.shape[1]] = 1
        return buffer


def _field(*shape: int, dtype: str = "int32") -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)
