"""The scheduler, which decides which tokens each step computes. It touches no device.

A sequence has no prefill or decode phase, only a count of computed tokens. A chunk of a prompt, a decode and the
recomputation after a preemption are all simply the next tokens that are not yet computed.

A step serves every decode first. Half of the remaining token budget goes to the oldest prefill, so that nothing can
starve it, and the rest goes to the prefills that are nearest their end. Prompts of equal length thus run one after
another, which gives them the lowest mean time to first token, and a short prompt need not wait for a long one to end.
When blocks run out, the call with the most running sequences has its youngest preempted. (waiting.py defines a call.)

With pipeline stages, several steps are in flight. Each stage runs them in order, so a later step may read or reuse an
earlier step's blocks at once, and a sequence waits only for a token that has yet to be sampled. With a single stage it
need not wait even for that, because the token is already on the devices: a decode may end one position past the
tokens that the host has. This is async scheduling.

A speculative draft is computed past a chunk's end, in the sequence's own blocks. It counts as computed, and enters the
prefix cache, only once it has been accepted.
"""

import math
import sys
from collections.abc import Iterable
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Generic

from tpu_serve.scheduling.block_pool import hash_block, root_hash
from tpu_serve.scheduling.cache_manager import CacheManager, TableUpdate
from tpu_serve.scheduling.sequence import Chunk, S
from tpu_serve.scheduling.waiting import Candidate, WaitingQueue

# While its call has other sequences running, a preempted sequence waits for (tokens to recompute) / this many
# steps. Otherwise a trickle of short requests could have it preempted and recomputed again and again.
RECOMPUTED_TOKENS_PER_BACKOFF_STEP = 16

_uncomputed = attrgetter("uncomputed")
_new_chunk = partial(tuple.__new__, Chunk)  # faster than Chunk(...), whose constructor is written in Python


class Scheduler(Generic[S]):
    """Schedules steps of at most `max_tokens` tokens, over at most `max_sequences` running sequences.

    There is one manager for each kind of cache. Each must have room for the longest sequence when that runs alone.
    For each step, call `schedule`, `attach_drafts` if there are drafts, and `take_table_updates`; run the step; and
    then call `complete`.
    """

    def __init__(
        self,
        managers: Iterable[CacheManager],
        block_size: int,
        max_sequences: int,
        max_tokens: int,
        prefix_caching: bool,
        stages: int = 1,
    ) -> None:
        self.managers = list(managers)
        self.waiting = WaitingQueue[S](self._total_blocks, self._cached_blocks)
        self.running: list[S] = []  # in order of admission
        self.preemptions = 0
        self._free_slots = list(range(max_sequences))
        self._block_size, self._max_tokens, self._prefix_caching = block_size, max_tokens, prefix_caching
        self._stages, self._steps = stages, 0
        self._too_large: set[S] = set()  # no preemption can make room for these until some sequence stops running

    @property
    def cache_usage(self) -> float:
        """The fraction of blocks in use, in the fullest cache."""
        return max(1 - manager.num_free_blocks / manager.num_blocks for manager in self.managers)

    def add(self, sequence: S) -> None:
        """Queues a sequence. It may come from a discarded scheduler, in which case it is computed from the start."""
        sequence.computed, sequence.slot, sequence.in_flight, sequence.preempted_at = 0, None, 0, None
        self.waiting.add(sequence)

    def remove(self, sequence: S) -> None:
        """Forgets a sequence that has finished or been aborted, and frees its slot and its blocks."""
        self.waiting.remove(sequence)
        self._too_large.discard(sequence)
        if sequence.slot is not None:
            self._free(sequence)

    def schedule(self, async_scheduling: bool = False) -> list[Chunk[S]]:
        """Returns the chunks of the next step, decodes first.

        Their tokens count as computed from here on, so the caller must run the step and then call `complete`. With
        `async_scheduling`, a sequence whose last token is still being sampled is decoded too.
        """
        self._steps += 1
        preemptions, max_chunks = self.preemptions, self._max_sequences_per_step()
        decodes, prefills = self._allocate_decodes(async_scheduling)
        self._preempt_for_waiting(prefills)
        if self.preemptions > preemptions:
            decodes = [chunk for chunk in decodes if chunk.sequence.slot is not None]
            prefills = [sequence for sequence in prefills if sequence.slot is not None]
        del decodes[min(max_chunks, self._max_tokens) :]
        for sequence, start, end, _, _, _ in decodes:
            sequence.computed = end
            sequence.in_flight += 1
            if not end % self._block_size and end <= len(sequence.tokens):  # otherwise `complete` does this
                self._cache_blocks(sequence, start, end)
        return decodes + self._schedule_prefills(prefills, self._max_tokens - len(decodes), max_chunks - len(decodes))

    def attach_drafts(self, chunks: list[Chunk[S]], drafts: list[list[int]]) -> list[Chunk[S]]:
        """Returns the chunks with their drafts, each cut to the token budget and the blocks that the step leaves over.

        A draft thus never displaces work that is certain to be useful.
        """
        budget, attached = self._max_tokens - sum(chunk.end - chunk.start for chunk in chunks), []
        for chunk, draft in zip(chunks, drafts, strict=True):
            if draft and chunk.end == len(chunk.sequence.tokens):
                sequence, start, end, do_sample, admitted, _ = chunk
                count = min(len(draft), budget, self._capacity(sequence) - end, sequence.max_length - 1 - end)
                if count > 0:
                    self._allocate(sequence, start, end + count)
                    chunk = Chunk(sequence, start, end, do_sample, admitted, draft[:count])
                    budget -= count
            attached.append(chunk)
        return attached

    def accept_draft(self, sequence: S) -> None:
        """Counts a draft's accepted tokens as computed. Call it after appending them and the token sampled next."""
        if sequence.slot is not None:  # else it was preempted in flight
            start, sequence.computed = sequence.computed, len(sequence.tokens) - 1
            self._cache_blocks(sequence, start, sequence.computed)

    def complete(self, chunks: list[Chunk[S]]) -> None:
        """Records that a step has run. Steps complete in the order in which they were scheduled."""
        for sequence, start, end, _, _, _ in chunks:
            sequence.in_flight -= 1
            # With async scheduling, a block's last token may have been unknown until now, so it is hashed here.
            if not end % self._block_size and end == start + 1 and sequence.slot is not None:
                self._cache_blocks(sequence, start, end)

    def take_table_updates(self) -> list[list[TableUpdate]]:
        """Returns each manager's block table changes since the last call. The devices apply them before the step."""
        return [manager.take_table_updates() for manager in self.managers]

    def _max_sequences_per_step(self) -> int:
        """Returns how many sequences a step may hold. Taking all of them would leave the other pipeline stages idle."""
        if self._stages == 1:
            return len(self.running) + len(self._free_slots)
        admissible = min(len(self.waiting), len(self._free_slots))
        for manager in self.managers if admissible else ():
            free_blocks = manager.num_free_blocks
            for count, sequence in enumerate(islice(self.waiting, admissible), 1):
                free_blocks -= manager.blocks_to_admit(sequence, 0)
                if free_blocks < 0:  # this one still counts, because a prefix cache hit may let it fit
                    admissible = count
                    break
        return -(-(len(self.running) + admissible) // self._stages)

    def _allocate_decodes(self, async_scheduling: bool) -> tuple[list[Chunk[S]], list[S]]:
        """Allocates blocks for the running sequences that have one token to compute, preempting if none are free.

        Returns their chunks, and the sequences that have more to compute. Either may include preempted sequences.
        """
        decodes, prefills = [], []
        for sequence in self.running.copy():
            start, end = sequence.computed, len(sequence.tokens)
            end += async_scheduling and start == end and end + 1 < sequence.max_length
            if start + 1 < end:
                prefills.append(sequence)
            elif start < end and not sequence.is_paused:
                decodes.append(_new_chunk((sequence, start, end, True, False, ())))
                if not start % self._block_size:
                    while sequence.slot is not None and self._capacity(sequence) < end:
                        self._preempt(next(self.waiting.over_fair_share(), self.running[-1]))
                    if sequence.slot is not None:
                        self._allocate(sequence, start, end)
        return decodes, prefills

    def _preempt_for_waiting(self, prefills: list[S]) -> None:
        """Preempts sequences that exceed their calls' fair shares, if that gives the next in line a slot and blocks."""
        for candidate in self.waiting.candidates():
            sequence = candidate.sequence
            if sequence in self._too_large or not any(self.waiting.over_fair_share(sequence)):
                continue
            cached_blocks = self._cached_blocks(sequence)
            if not self._should_admit(candidate, cached_blocks, prefills):
                continue
            if (victims := self._victims(sequence, cached_blocks)) is not None:
                for victim in victims:
                    self._preempt(victim)
                return
            self._too_large.add(sequence)

    def _victims(self, sequence: S, cached_blocks: int) -> list[S] | None:
        """Returns the fewest sequences to preempt for this one to fit, or None if too few exceed their fair shares."""
        count = 0 if self._free_slots else 1
        for manager in self.managers:
            needed = manager.preemptions_to_admit(sequence, cached_blocks, self.waiting.over_fair_share(sequence))
            if needed is None:
                return None
            count = max(count, needed)
        return list(islice(self.waiting.over_fair_share(sequence), count))

    def _schedule_prefills(self, prefills: list[S], budget: int, max_chunks: int) -> list[Chunk[S]]:
        """Divides `budget` tokens among at most `max_chunks` prefills, and admits waiting sequences on the way."""
        chunks: dict[S, Chunk[S]] = {}

        def extend_chunk(sequence: S, max_count: int, admitted: bool = False) -> int:
            """Adds up to `max_count` tokens to the sequence's chunk, and returns how many it added."""
            start = computed = sequence.computed
            end = sequence.computed = computed + min(max_count, sequence.uncomputed)
            if sequence in chunks:
                start, admitted = chunks[sequence].start, chunks[sequence].admitted
            else:
                sequence.in_flight += 1
            do_sample = end == len(sequence.tokens)
            chunks[sequence] = _new_chunk((sequence, start, end, do_sample, admitted, ()))
            self._allocate(sequence, start, end)
            self._cache_blocks(sequence, computed, end)  # a step writes KV before it reads, so it can share these too
            if do_sample:
                prefills.remove(sequence)
            return end - computed

        if prefills and budget and max_chunks:
            budget -= extend_chunk(prefills[0], -(-budget // 2))
        while budget:
            has_room = len(chunks) < max_chunks
            if has_room and (admitted := self._admit_next(prefills)):
                prefills.append(admitted)
                budget -= extend_chunk(admitted, 1, admitted=True)
            elif eligible := [sequence for sequence in prefills if has_room or sequence in chunks]:
                budget -= extend_chunk(min(eligible, key=_uncomputed), budget)
            else:
                break
        return list(chunks.values())

    def _admit_next(self, prefills: list[S]) -> S | None:
        """Admits the next in line whose entire prompt fits, so that no prefill is begun only to be preempted."""
        for candidate in self.waiting.candidates() if self._free_slots else ():
            sequence = candidate.sequence
            cached_blocks = self._cached_blocks(sequence)
            if self._should_admit(candidate, cached_blocks, prefills) and self._fits(sequence, cached_blocks):
                sequence.slot, sequence.computed = self._free_slots.pop(), cached_blocks * self._block_size
                if sequence.cached_tokens is None:
                    sequence.cached_tokens = sequence.computed
                for manager in self.managers:
                    manager.admit(sequence, cached_blocks)
                self.waiting.mark_admitted(sequence)
                self.running.append(sequence)
                return sequence
        return None

    def _should_admit(self, candidate: Candidate[S], cached_blocks: int, prefills: list[S]) -> bool:
        """Returns whether a waiting sequence should be admitted in this step, provided that there is room for it."""
        sequence, cached = candidate.sequence, cached_blocks * self._block_size
        uncached = len(sequence.tokens) - cached
        if sequence.in_flight or any(other.call is sequence.call for other in prefills):
            return False  # it must not sample a token twice, nor overtake a sequence of the same call
        waited = math.inf if sequence.preempted_at is None else self._steps - sequence.preempted_at
        if waited < uncached // RECOMPUTED_TOKENS_PER_BACKOFF_STEP and self.waiting.has_running_sibling(sequence):
            return False
        if not prefills:
            return True
        oldest, shortest = prefills[0], min(prefills, key=_uncomputed)  # the two that get this step's tokens
        if self._will_compute(oldest, sequence, cached) or self._will_compute(shortest, sequence, cached):
            return False  # by waiting, it gets that block from the prefix cache
        return candidate.is_overdue or uncached < shortest.uncomputed

    def _will_compute(self, prefill: S, sequence: S, start: int) -> bool:
        """Returns whether `prefill` has yet to compute a block identical to the block of `sequence` at `start`."""
        end = start + self._block_size
        if not (
            self._prefix_caching and prefill.computed < end <= min(sequence.max_cached_tokens, len(prefill.tokens))
        ):
            return False
        return self._block_hashes(sequence, start, end) == self._block_hashes(prefill, start, end)

    def _preempt(self, sequence: S) -> None:
        self._free(sequence)
        self.waiting.mark_preempted(sequence)
        self.preemptions, sequence.preempted_at = self.preemptions + 1, self._steps

    def _free(self, sequence: S) -> None:
        """Takes a running sequence's slot and blocks away."""
        self.running.remove(sequence)
        for manager in self.managers:
            manager.free(sequence)
        self._free_slots.append(sequence.slot or 0)
        self._too_large.clear()
        sequence.computed, sequence.slot = 0, None

    def _fits(self, sequence: S, cached_blocks: int) -> bool:
        """Returns whether every manager has the free blocks to admit the sequence."""
        return all(
            manager.blocks_to_admit(sequence, cached_blocks) <= manager.num_free_blocks for manager in self.managers
        )

    def _capacity(self, sequence: S) -> int:
        """Returns the length up to which every manager can allocate for a running sequence."""
        capacity = sys.maxsize
        for manager in self.managers:
            capacity = min(capacity, manager.capacity(sequence))
        return capacity

    def _allocate(self, sequence: S, start: int, end: int) -> None:
        for manager in self.managers:
            manager.allocate(sequence, start, end)

    def _cache_blocks(self, sequence: S, start: int, end: int) -> None:
        """Offers the blocks that the positions from `start` up to `end` fill to every manager's prefix cache."""
        if self._prefix_caching and (first := start // self._block_size) < end // self._block_size:
            hashes = self._block_hashes(sequence, start, end)
            for manager in self.managers:
                manager.cache_blocks(sequence, first, hashes)

    def _cached_blocks(self, sequence: S) -> int:
        """Returns the length, in blocks, of the longest prefix of the sequence that every manager can reuse."""
        if not (self._prefix_caching and (hashes := self._block_hashes(sequence, 0, sequence.max_cached_tokens))):
            return 0
        lengths: Iterable[int] = self.managers[0].reusable_prefixes(hashes)
        for manager in self.managers[1:]:
            lengths = filter(manager.reusable_prefixes(hashes).__contains__, lengths)
        return max(lengths, default=0)

    def _total_blocks(self, sequence: S) -> int:
        return -(-len(sequence.tokens) // self._block_size)

    def _block_hashes(self, sequence: S, start: int, end: int) -> list[bytes]:
        """Returns the hashes of the blocks that the positions from `start` up to `end` fill."""
        hashes, keys, size = sequence.block_hashes, sequence.extra_hash_keys, self._block_size
        for index in range(len(hashes), end // size):
            parent = hashes[-1] if hashes else root_hash(sequence.salt)
            extra_keys = b"".join(key for at, key in keys.items() if at // size == index) if keys else b""
            hashes.append(hash_block(parent, sequence.tokens[index * size : (index + 1) * size], extra_keys))
        return hashes[start // size : end // size]
