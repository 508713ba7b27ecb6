"""The scheduler against a model of the KV cache, in which each row remembers the whole prefix that it stands for."""

import itertools
from collections import Counter, deque

import pytest
from fuzzing import fuzz
from hypothesis import given
from hypothesis import strategies as st

from tpu_serve.scheduling.block_pool import BlockPool
from tpu_serve.scheduling.cache_manager import FullAttentionManager
from tpu_serve.scheduling.scheduler import Scheduler
from tpu_serve.scheduling.sequence import Sequence

LONGEST = 24
# Two tokens make shared prefixes common.
PROMPTS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=16), min_size=1, max_size=4)
ADD = st.tuples(st.just("add"), PROMPTS, st.integers(1, 8))
STEP = st.tuples(st.just("step"), st.lists(st.integers(0, 1), max_size=6))  # with every sequence's draft
ACTIONS = st.lists(st.one_of(ADD, STEP, st.tuples(st.just("abort"), st.integers(0, 9))), max_size=60)


def new_scheduler(num_blocks, block_size, *limits, **options):
    return Scheduler([FullAttentionManager(num_blocks, block_size)], block_size, *limits, **options)


def with_next(tokens):
    return [*tokens, sum(tokens) % 2]


class Simulation:
    def __init__(self, pages, page_size, max_sequences, max_tokens, prefix_caching, stages):
        """No stages stands for one that runs ahead."""
        self.run_ahead, stages = not stages, stages or 1
        self.scheduler = new_scheduler(pages, page_size, max_sequences, max_tokens, prefix_caching, stages)
        self.page_size, self.max_sequences, self.max_tokens, self.stages = page_size, max_sequences, max_tokens, stages
        self.rows, self.final_length, self.flights = {}, {}, deque()

    def add(self, prompts, new_tokens):
        call = object()
        for prompt in prompts:
            sequence = Sequence(list(prompt), max_length=len(prompt) + 8, call=call)  # most end sooner, as at a stop
            self.final_length[sequence] = len(prompt) + new_tokens
            self.scheduler.add(sequence)

    def abort(self, index):
        if index < len(self.final_length):
            self.remove(list(self.final_length)[index])

    def remove(self, sequence):
        del self.final_length[sequence]
        self.scheduler.remove(sequence)

    def row(self, sequence, position):
        return self.scheduler.managers[0].blocks_of(sequence)[position // self.page_size], position % self.page_size

    def has_room(self):
        return len(self.flights) < self.stages + (self.run_ahead and not any(any(f[2]) for f in self.flights))

    def step(self, draft=()):
        while self.has_room() and (chunks := self.scheduler.schedule(self.run_ahead)):
            chunks = self.scheduler.attach_drafts(chunks, [list(draft)] * len(chunks))
            self.launch(chunks, [list(chunk.draft) for chunk in chunks])
        assert self.flights or not self.final_length
        if self.flights:
            self.land(*self.flights.popleft())

    def launch(self, chunks, drafts):
        assert len(chunks) <= -(-self.max_sequences // self.stages)
        assert sum(end - start for _, start, end, *_ in chunks) + sum(map(len, drafts)) <= self.max_tokens
        writer_of = {}
        for (sequence, start, end, *_), draft in zip(chunks, drafts, strict=True):
            assert start < end <= min(len(sequence.tokens) + self.run_ahead, sequence.max_length - 1 - len(draft))
            tokens = sequence.tokens + draft if draft else with_next(sequence.tokens)
            for position in range(start, end + len(draft)):
                row = self.row(sequence, position)
                assert writer_of.setdefault(row[0], sequence) is sequence
                self.rows[row] = tokens[: position + 1]
        for sequence in self.scheduler.running:
            for position in range(sequence.computed):
                assert self.rows[self.row(sequence, position)] == with_next(sequence.tokens)[: position + 1]
        self.flights.append((chunks, [end >= len(sequence.tokens) for sequence, _, end, *_ in chunks], drafts))

    def land(self, chunks, draws, drafts):
        self.scheduler.complete(chunks)
        for (sequence, _, end, *_), draw, draft in zip(chunks, draws, drafts, strict=True):
            if draw and sequence in self.final_length:
                assert end == len(sequence.tokens)  # else this token was drawn twice
                sequence.tokens = with_next(sequence.tokens)
                for guess in draft:
                    if guess != sequence.tokens[-1] or len(sequence.tokens) == self.final_length[sequence]:
                        break
                    sequence.tokens = with_next(sequence.tokens)
                if draft:
                    self.scheduler.accept_draft(sequence)
                if len(sequence.tokens) == self.final_length[sequence]:
                    self.remove(sequence)

    def check_books(self):
        scheduler, pool = self.scheduler, self.scheduler.managers[0].pool
        held = Counter(page for sequence in scheduler.running for page in scheduler.managers[0].blocks_of(sequence))
        assert pool.ref_counts == [held[page] for page in range(len(pool.ref_counts))]
        assert set(pool.free_blocks) == set(range(len(pool.ref_counts))) - set(held)
        assert not any(sequence.slot is not None for sequence in scheduler.waiting)
        everyone = [*scheduler.running, *scheduler.waiting]
        assert len(scheduler.running) + len(scheduler.waiting) == len(self.final_length)
        for call in {sequence.call for sequence in self.final_length}:  # all there, and each call's in order
            assert [own for own in everyone if own.call is call] == [
                own for own in self.final_length if own.call is call
            ]
        slots = [sequence.slot for sequence in scheduler.running]
        assert len(set(slots) & set(range(self.max_sequences))) == len(slots)


@fuzz(1500)
@given(
    st.integers(1, 5),
    st.integers(0, 8),
    st.integers(1, 6),
    st.integers(1, 20),
    st.booleans(),
    st.integers(0, 4),
    ACTIONS,
)
def test_no_page_leaks_or_is_shared_wrongly(page_size, spare, max_sequences, max_tokens, caching, stages, actions):
    simulation = Simulation(-(-LONGEST // page_size) + spare, page_size, max_sequences, max_tokens, caching, stages)
    for name, *arguments in actions:
        getattr(simulation, name)(*arguments)
        simulation.check_books()
    for _ in range(
        (stages or 2) * LONGEST * len(simulation.final_length)
    ):  # the oldest advances once its last step is back
        simulation.step()
        simulation.check_books()
    assert not simulation.final_length


def test_decodes_go_before_a_long_prompt():
    scheduler = new_scheduler(64, 4, 4, 8, True)
    short, long = Sequence([1]), Sequence([2] * 30)
    scheduler.add(short)
    scheduler.add(long)
    scheduler.schedule()
    short.tokens.append(1)
    assert [chunk[:3] for chunk in scheduler.schedule()] == [(short, 1, 2), (long, 7, 14)]


def add_call(scheduler, *prompts):
    call = object()
    sequences = [Sequence(list(prompt), call=call) for prompt in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def step(scheduler):
    """Returns the number of tokens that were computed."""
    chunks = scheduler.schedule()
    scheduler.complete(chunks)
    for sequence, _, end, *_ in chunks:
        if end == len(sequence.tokens):
            sequence.tokens.append(0)
    return sum(end - start for _, start, end, *_ in chunks)


def steps_to_first_token(scheduler, sequence, meanwhile=lambda: None):
    prompt = len(sequence.tokens)
    for count in range(1, 1000):
        meanwhile()
        step(scheduler)
        if len(sequence.tokens) > prompt:
            return count
    return None


@pytest.mark.parametrize("long_prompts", [1, 20])
@pytest.mark.parametrize("pages", [2000, 100_000])  # room for one of them, or for all
def test_a_short_prompt_does_not_wait_for_long_ones(long_prompts, pages):
    scheduler = new_scheduler(pages, 16, 8, 256, True)
    for token in range(long_prompts):
        add_call(scheduler, [token] * 30_000)
    step(scheduler)
    assert steps_to_first_token(scheduler, *add_call(scheduler, [99] * 5)) == 1


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    scheduler = new_scheduler(1000, 16, 8, 256, True)
    steps_to_first_token(scheduler, *add_call(scheduler, [1] * 4000))
    for token in (2, 3):
        add_call(scheduler, [token] * 3000)
    step(scheduler)
    assert steps_to_first_token(scheduler, *add_call(scheduler, [1] * 4000 + [4] * 20)) == 1


@pytest.mark.parametrize("length", [5, 128, 256])
@pytest.mark.parametrize("pages", [200, 10_000])
def test_a_flood_of_short_prompts_does_not_starve_a_long_one(length, pages):
    scheduler, tokens = new_scheduler(pages, 16, 64, 256, True), itertools.count(1)

    def flood():
        for sequence in list(scheduler.running):
            if sequence.tokens[-1] == 0:
                scheduler.remove(sequence)
        for _ in range(2 + 256 // length):
            add_call(scheduler, [next(tokens)] * length)

    alone = 2560 // 256
    assert steps_to_first_token(scheduler, *add_call(scheduler, [-1] * 2560), flood) <= 3 * alone + 2


def test_prompts_of_one_length_run_one_after_another():
    scheduler = new_scheduler(1000, 16, 8, 256, True)
    sequences = [add_call(scheduler, [token] * 1000)[0] for token in range(4)]
    assert [steps_to_first_token(scheduler, sequence) for sequence in sequences] == [4, 4, 4, 4]


def test_calls_that_arrive_together_compute_their_shared_prefix_once():
    scheduler = new_scheduler(10_000, 16, 8, 256, True)
    first = add_call(scheduler, [1] * 1600 + [2] * 800)
    computed = step(scheduler)
    sequences = first + [add_call(scheduler, [1] * 1600 + [token] * 16)[0] for token in (3, 4, 5)]
    while not all(sequence.tokens[-1] == 0 for sequence in sequences):
        computed += step(scheduler)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 1600, 1600, 1600]
    assert computed < 2400 + 3 * 16 + 20  # the rest are decodes


@pytest.mark.parametrize(("pages", "slots", "tokens"), [(1000, 8, 64), (1000, 8, 8), (16, 64, 64)])
def test_a_call_that_holds_every_slot_or_page_makes_room(pages, slots, tokens):
    scheduler = new_scheduler(pages, 16, slots, tokens, True)
    add_call(scheduler, *[[1]] * 128)
    for _ in range(3):
        step(scheduler)
    assert len(scheduler.running) == min(pages, slots)
    assert steps_to_first_token(scheduler, *add_call(scheduler, [2])) == 1


def test_two_large_calls_settle_on_half_of_the_slots_each():
    scheduler = new_scheduler(1000, 16, 9, 64, True)
    add_call(scheduler, *[[1]] * 128)
    step(scheduler)
    add_call(scheduler, *[[2]] * 128)
    for _ in range(20):
        step(scheduler)
    assert Counter(sequence.tokens[0] for sequence in scheduler.running) == {1: 5, 2: 4}
    assert scheduler.preemptions == 4


def run_for(scheduler, steps):
    return sum(step(scheduler) for _ in range(steps))


def test_no_sequence_is_preempted_for_a_prompt_that_still_would_not_fit():
    scheduler = new_scheduler(400, 16, 64, 512, True)
    add_call(scheduler, [1] * 3000)
    add_call(scheduler, *[[2] * 20] * 32)
    run_for(scheduler, 10)
    add_call(scheduler, [3] * 3500)
    run_for(scheduler, 10)
    assert (len(scheduler.running), scheduler.preemptions) == (33, 0)


def test_a_call_uses_the_slots_that_a_waiting_long_prompt_cannot():
    scheduler = new_scheduler(10_000, 16, 64, 256, True)
    for token in (1, 2):
        add_call(scheduler, [token] * 30_000)
    step(scheduler)
    assert steps_to_first_token(scheduler, add_call(scheduler, *[[3] * 5] * 16)[-1]) == 1


def test_a_short_prompt_passes_a_long_one_that_was_preempted():
    scheduler = new_scheduler(380, 16, 64, 512, True)
    for token in (1, 2):
        add_call(scheduler, [token] * 3000)
    while not scheduler.preemptions:
        step(scheduler)
    assert steps_to_first_token(scheduler, *add_call(scheduler, [3] * 5)) == 1


def test_when_pages_run_out_the_largest_call_gives_way():
    scheduler = new_scheduler(500, 16, 128, 512, True)
    add_call(scheduler, *[[1] * 20] * 128)
    run_for(scheduler, 60)
    (newcomer,) = add_call(scheduler, [2] * 1000)
    steps_to_first_token(scheduler, newcomer)
    run_for(scheduler, 200)
    assert len(newcomer.tokens) == 1201


def test_a_trickle_of_short_requests_does_not_have_a_sequence_recomputed_each_time():
    scheduler = new_scheduler(10_000, 16, 4, 512, False)
    add_call(scheduler, *([token] * 4000 for token in range(4)))
    run_for(scheduler, 40)
    computed = 0
    for _ in range(20):
        (short,) = add_call(scheduler, [9] * 5)
        computed += run_for(scheduler, 2)
        assert len(short.tokens) == 7
        scheduler.remove(short)
        computed += run_for(scheduler, 10)
    assert computed < 2 * 4000


def test_a_prompt_does_not_wait_for_a_shared_prefix_that_is_not_being_computed():
    scheduler = new_scheduler(10_000, 16, 64, 512, True)
    for prompt in ([1] * 30_000, [7] * 1000 + [2] * 28_000, [3] * 20_000):
        add_call(scheduler, prompt)
        step(scheduler)
    assert steps_to_first_token(scheduler, *add_call(scheduler, [7] * 1000 + [4] * 5)) <= 4


def test_sequences_are_dealt_over_the_steps_in_flight():
    scheduler = new_scheduler(64, 4, 8, 8, True, stages=3)
    for token in range(6):
        scheduler.add(Sequence([token]))
    assert [len(scheduler.schedule()) for _ in range(4)] == [2, 2, 2, 0]


def test_a_backlog_that_cannot_start_does_not_count():
    scheduler = new_scheduler(8, 4, 64, 64, False, stages=3)
    for token in range(64):
        scheduler.add(Sequence([token]))
    assert [len(scheduler.schedule()) for _ in range(4)] == [3, 3, 2, 0]


def test_eviction_takes_the_end_of_the_oldest_prefix_first():
    scheduler = new_scheduler(6, 2, 1, 16, True)

    def cached_tokens(tokens):
        scheduler.add(sequence := Sequence(tokens))
        scheduler.schedule()
        scheduler.remove(sequence)
        return sequence.cached_tokens

    assert [cached_tokens([token] * length) for token, length in [(1, 7), (2, 7), (2, 7), (1, 7)]] == [0, 0, 6, 4]


def test_a_page_that_is_computed_again_outlives_its_older_twin():
    pool = BlockPool(2)
    for _ in range(2):
        (page,) = pool.allocate(1)
        pool.cache(page, b"key")
        pool.free([page])
    pool.allocate(1)
    assert pool.lookup([b"key"]) == [page]
