"""An engine and devices in miniature, which check every step that a scheduler gives them.

Where a real cache stores a token's keys and values, these store the entire prefix that ends with the token. Reading a
block that is stale, or that belongs to another prefix, therefore fails an assertion.
"""

from collections import Counter, defaultdict, deque

from scheduling.cache_kinds import NO_BLOCK, SlidingWindowManager, SnapshotManager, SparseManager
from tpu_serve.scheduling.scheduler import Scheduler
from tpu_serve.scheduling.sequence import Sequence


def with_next(tokens):
    """Returns the tokens followed by the one that the simulated model samples after them."""
    return [*tokens, sum(tokens) % 2]


def tokens_of(chunk):
    """Returns the tokens that the devices see, up to the end of the chunk's draft."""
    return [*with_next(chunk.sequence.tokens)[: chunk.end], *chunk.draft]


class DeviceCache:
    """One kind of cache on the devices. It finds blocks only through a table that is built from table updates."""

    def __init__(self, manager, block_size):
        self.manager, self.block_size = manager, block_size
        self.table, self.contents = defaultdict(list), {}

    def update_table(self, chunks, updates, running):
        """Applies the updates, and checks that they give each entry exactly once for each admission."""
        for chunk in chunks:
            if chunk.admitted:
                self.table[chunk.sequence.slot].clear()
        for slot, first, blocks in updates:
            assert blocks and first == len(self.table[slot])
            self.table[slot] += blocks
        assert {update.slot for update in updates} <= {sequence.slot for sequence in running}
        for sequence in running:
            assert self.table[sequence.slot] == list(self.manager.blocks_of(sequence))

    def address(self, sequence, position):
        return self.table[sequence.slot][position // self.block_size], position % self.block_size

    def write(self, chunks, is_stored=lambda block, offset: True):
        writer_of = {}
        for chunk in chunks:
            tokens = tokens_of(chunk)
            for position in range(chunk.start, len(tokens)):
                block, offset = self.address(chunk.sequence, position)
                if is_stored(block, offset):
                    assert block != NO_BLOCK and writer_of.setdefault(block, chunk.sequence) is chunk.sequence
                    self.contents[block, offset] = tokens[: position + 1]

    def read(self, sequence, position):
        assert self.contents[self.address(sequence, position)] == with_next(sequence.tokens)[: position + 1]

    def check_ref_counts(self, running):
        manager, pool = self.manager, self.manager.pool
        if isinstance(manager, SparseManager):
            references = Counter(block for sequence in running for block in manager.held[sequence].values())
        else:
            references = Counter(block for sequence in running for block in manager.blocks_of(sequence))
        assert pool.ref_counts == [references[block] for block in range(manager.num_blocks)]
        assert set(pool.free_blocks) == set(range(manager.num_blocks)) - set(references)


class AttentionCache(DeviceCache):
    def run(self, chunks, running):
        """Writes the chunks, and then reads all that they, or any running sequence's next token, attend to."""
        self.write(chunks)
        starts = {chunk.sequence: chunk.start for chunk in chunks}
        for sequence in running:
            first = 0
            if isinstance(self.manager, SlidingWindowManager):
                first = max(0, starts.get(sequence, sequence.computed) - self.manager.window + 1)
            for position in range(first, sequence.computed):
                self.read(sequence, position)


class SnapshotCache(DeviceCache):
    def run(self, chunks, running):
        """Reads the snapshots from which new sequences resume, and only then writes this step's."""
        for chunk in chunks:
            if chunk.admitted and chunk.start:
                self.read(chunk.sequence, chunk.start - 1)
        self.write(chunks, lambda block, offset: block != NO_BLOCK and offset == self.block_size - 1)


class Simulation:
    """Drives a scheduler as the engine does. Zero `stages` stands for one stage with async scheduling."""

    def __init__(self, managers, block_size, max_sequences, max_tokens, prefix_caching=True, stages=1):
        self.async_scheduling, self.stages = not stages, stages or 1
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.scheduler = Scheduler(managers, block_size, max_sequences, max_tokens, prefix_caching, self.stages)
        self.caches = [
            (SnapshotCache if isinstance(manager, SnapshotManager) else AttentionCache)(manager, block_size)
            for manager in managers
        ]
        self.final_length = {}  # of each unfinished sequence
        self.in_flight = deque()

    def add(self, prompts, new_tokens):
        """Adds one call. Most sequences end before their `max_length`, as they would at a stop token."""
        call = object()
        sequences = [Sequence(list(prompt), max_length=len(prompt) + 8, call=call) for prompt in prompts]
        for sequence in sequences:
            self.final_length[sequence] = len(sequence.tokens) + new_tokens
            self.scheduler.add(sequence)
        return sequences

    def abort(self, index):
        if index < len(self.final_length):
            self.remove(list(self.final_length)[index])

    def remove(self, sequence):
        del self.final_length[sequence]
        self.scheduler.remove(sequence)

    def step(self, draft=()):
        """Launches as many steps as may be in flight, proposing `draft` for every chunk, and completes the oldest."""
        while self.has_room() and (chunks := self.scheduler.schedule(self.async_scheduling)):
            self.launch(self.scheduler.attach_drafts(chunks, [list(draft)] * len(chunks)))
        assert self.in_flight or not self.final_length
        if self.in_flight:
            self.complete(self.in_flight.popleft())

    def finish(self, max_steps):
        for _ in range(max_steps):
            if not (self.final_length or self.in_flight):
                break
            self.step()
            self.check_bookkeeping()
        assert not self.final_length and self.scheduler.cache_usage == 0

    def has_room(self):
        awaits_draft = any(chunk.draft for chunks in self.in_flight for chunk in chunks)
        return len(self.in_flight) < self.stages + (self.async_scheduling and not awaits_draft)

    def launch(self, chunks):
        assert len(chunks) <= -(-self.max_sequences // self.stages)
        assert sum(chunk.end - chunk.start + len(chunk.draft) for chunk in chunks) <= self.max_tokens
        for sequence, start, end, do_sample, _, draft in chunks:
            assert (
                start < end <= min(len(sequence.tokens) + self.async_scheduling, sequence.max_length - 1 - len(draft))
            )
            assert do_sample == (end >= len(sequence.tokens))
        for cache, updates in zip(self.caches, self.scheduler.take_table_updates(), strict=True):
            cache.update_table(chunks, updates, self.scheduler.running)
            cache.run(chunks, self.scheduler.running)
        self.in_flight.append(chunks)

    def complete(self, chunks):
        self.scheduler.complete(chunks)
        for sequence, _, end, do_sample, _, draft in chunks:
            if do_sample and sequence in self.final_length:
                assert end == len(sequence.tokens)  # else this token was sampled twice
                sequence.tokens = with_next(sequence.tokens)
                for guess in draft:
                    if guess != sequence.tokens[-1] or len(sequence.tokens) == self.final_length[sequence]:
                        break
                    sequence.tokens = with_next(sequence.tokens)
                if draft:
                    self.scheduler.accept_draft(sequence)
                if len(sequence.tokens) == self.final_length[sequence]:
                    self.remove(sequence)

    def check_bookkeeping(self):
        """Checks that no block, slot or sequence is lost or counted twice, and that each call is still in order."""
        scheduler = self.scheduler
        for cache in self.caches:
            cache.check_ref_counts(scheduler.running)
        assert all(sequence.slot is None for sequence in scheduler.waiting)
        assert len(scheduler.running) + len(scheduler.waiting) == len(self.final_length)
        sequences = [*scheduler.running, *scheduler.waiting]
        for call in {sequence.call for sequence in self.final_length}:
            expected = [sequence for sequence in self.final_length if sequence.call is call]
            assert [sequence for sequence in sequences if sequence.call is call] == expected
        slots = [sequence.slot for sequence in scheduler.running]
        assert len(set(slots) & set(range(self.max_sequences))) == len(slots)
