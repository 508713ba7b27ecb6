"""Tests of the scheduler: random workloads on simulated devices, then its fairness, then its use of cache managers."""

import itertools
from collections import Counter
from unittest.mock import Mock

import pytest
from fuzzing import fuzz
from hypothesis import given
from hypothesis import strategies as st

from scheduling.cache_kinds import SlidingWindowManager, SnapshotManager
from scheduling.simulation import Simulation
from tpu_serve.scheduling.block_pool import BlockPool
from tpu_serve.scheduling.cache_manager import FullAttentionManager
from tpu_serve.scheduling.scheduler import Scheduler
from tpu_serve.scheduling.sequence import Sequence

MAX_LENGTH = 24
# A vocabulary of two tokens makes shared prefixes common.
PROMPTS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=16), min_size=1, max_size=4)
ADD = st.tuples(st.just("add"), PROMPTS, st.integers(1, 8))
STEP = st.tuples(st.just("step"), st.lists(st.integers(0, 1), max_size=6))  # with every sequence's draft
ACTIONS = st.lists(st.one_of(ADD, STEP, st.tuples(st.just("abort"), st.integers(0, 9))), max_size=60)


@st.composite
def cache_managers(draw, kind, block_size, max_tokens):
    """Generates a manager that has room for the longest sequence, and at most a few blocks more."""
    longest, spare = -(-MAX_LENGTH // block_size), draw(st.integers(0, 8))
    if kind == "full":
        return FullAttentionManager(longest + spare, block_size)
    if kind == "window":
        manager_type, options = SlidingWindowManager, (draw(st.integers(1, 8)), max_tokens)
    else:
        manager_type, options = SnapshotManager, (draw(st.integers(1, 3)),)
    return manager_type(manager_type(0, block_size, *options).peak_blocks(longest) + spare, block_size, *options)


@pytest.mark.parametrize("kinds", ["full", "full+full", "full+window", "snapshot+window+full"])
def test_no_block_leaks_or_is_shared_wrongly(kinds):
    @fuzz(1500 if kinds == "full" else 600)
    @given(
        st.data(), st.integers(1, 5), st.integers(1, 6), st.integers(1, 20), st.booleans(), st.integers(0, 4), ACTIONS
    )
    def check(data, block_size, max_sequences, max_tokens, caching, stages, actions):
        managers = [data.draw(cache_managers(kind, block_size, max_tokens)) for kind in kinds.split("+")]
        simulation = Simulation(managers, block_size, max_sequences, max_tokens, caching, stages)
        for name, *arguments in actions:
            getattr(simulation, name)(*arguments)
            simulation.check_bookkeeping()
        # The oldest sequence advances whenever its last step has completed.
        simulation.finish(max_steps=(stages or 2) * MAX_LENGTH * len(simulation.final_length))

    check()


def new_scheduler(num_blocks, block_size, *limits, **options):
    return Scheduler([FullAttentionManager(num_blocks, block_size)], block_size, *limits, **options)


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
    """Runs one step in which every sampled token is 0, and returns how many tokens it computed."""
    chunks = scheduler.schedule()
    scheduler.complete(chunks)
    for chunk in chunks:
        if chunk.do_sample:
            chunk.sequence.tokens.append(0)
    return sum(chunk.end - chunk.start for chunk in chunks)


def steps_to_first_token(scheduler, sequence, meanwhile=lambda: None):
    prompt = len(sequence.tokens)
    for count in range(1, 1000):
        meanwhile()
        step(scheduler)
        if len(sequence.tokens) > prompt:
            return count
    return None


@pytest.mark.parametrize("long_prompts", [1, 20])
@pytest.mark.parametrize("blocks", [2000, 100_000])  # room for one of them, or for all
def test_a_short_prompt_does_not_wait_for_long_ones(long_prompts, blocks):
    scheduler = new_scheduler(blocks, 16, 8, 256, True)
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
@pytest.mark.parametrize("blocks", [200, 10_000])
def test_a_flood_of_short_prompts_does_not_starve_a_long_one(length, blocks):
    scheduler, tokens = new_scheduler(blocks, 16, 64, 256, True), itertools.count(1)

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


@pytest.mark.parametrize(("blocks", "slots", "tokens"), [(1000, 8, 64), (1000, 8, 8), (16, 64, 64)])
def test_a_call_that_holds_every_slot_or_block_makes_room(blocks, slots, tokens):
    scheduler = new_scheduler(blocks, 16, slots, tokens, True)
    add_call(scheduler, *[[1]] * 128)
    for _ in range(3):
        step(scheduler)
    assert len(scheduler.running) == min(blocks, slots)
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


def test_when_blocks_run_out_the_largest_call_gives_way():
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


def test_sequences_are_spread_over_the_steps_in_flight():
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


def test_a_block_that_is_computed_again_outlives_its_older_duplicate():
    pool = BlockPool(2)
    for _ in range(2):
        (block,) = pool.allocate(1)
        pool.cache(block, b"hash")
        pool.free([block])
    pool.allocate(1)
    assert pool.lookup([b"hash"]) == [block]


def test_a_sliding_window_serves_a_prompt_that_is_longer_than_its_cache():
    simulation = Simulation([FullAttentionManager(64, 4), SlidingWindowManager(5, 4, 8, 8)], 4, 2, 8)
    simulation.add([[1] * 200], 8)
    simulation.finish(max_steps=40)
    assert simulation.scheduler.preemptions == 0


@pytest.mark.parametrize(("shared", "interval", "reused"), [(40, 4, 40), (38, 1, 38), (38, 2, 36), (38, 4, 0)])
def test_a_prefix_is_reused_only_where_every_cache_can_resume(shared, interval, reused):
    """The window's cache is too small to resume before token 36, so the snapshot at token 32 is of no use."""
    managers = [FullAttentionManager(64, 2), SnapshotManager(64, 2, interval), SlidingWindowManager(6, 2, 7, 4)]
    simulation = Simulation(managers, 2, 2, 4)
    simulation.add([[1] * 40], 1)
    simulation.finish(max_steps=20)
    (second,) = simulation.add([[1] * shared + [0]], 1)
    simulation.finish(max_steps=20)
    assert second.cached_tokens == reused


@pytest.mark.parametrize("sizes", [(4, 16), (16, 4)])
def test_a_sequence_gets_blocks_from_every_manager_or_from_none(sizes):
    scheduler = Scheduler([FullAttentionManager(size, 4) for size in sizes], 4, 4, 64, False)
    (first,), (second,) = add_call(scheduler, [1] * 9), add_call(scheduler, [2] * 9)
    step(scheduler)
    assert (scheduler.running, list(scheduler.waiting)) == ([first], [second])
    assert [manager.num_blocks - manager.num_free_blocks for manager in scheduler.managers] == [3, 3]
    assert scheduler.cache_usage == 3 / 4


@pytest.mark.parametrize("stages", [1, 2])
def test_a_decode_within_a_block_does_not_call_the_manager(stages):
    manager = Mock(wraps=FullAttentionManager(8, 16), num_free_blocks=8)
    scheduler = Scheduler([manager], 16, 4, 64, True, stages)
    add_call(scheduler, [1])
    step(scheduler)
    assert manager.method_calls
    manager.reset_mock()
    assert run_for(scheduler, 14) == 14
    assert manager.method_calls == []


def test_a_reused_slot_gets_only_the_table_updates_of_its_new_sequence():
    scheduler = new_scheduler(8, 2, 1, 16, False)
    (manager,) = scheduler.managers
    first, second = add_call(scheduler, [1] * 5, [2] * 3)
    step(scheduler)
    blocks = manager.blocks_of(first)
    scheduler.remove(first)
    step(scheduler)
    assert scheduler.take_table_updates() == [[(0, 0, manager.blocks_of(second))]]
    assert scheduler.take_table_updates() == [[]]
    assert list(blocks) == [0, 1, 2]  # whoever holds a freed sequence's blocks can still read them
