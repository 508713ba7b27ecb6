"""Tests that weights are loaded with few, large reads, as Linux counts them, and within a bound on memory."""

import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
import tiny
from formats import Awq, Compressed, Gptq

from tpu_serve import CheckpointError
from tpu_serve.checkpoint import sources
from tpu_serve.checkpoint.files import reading
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.loading import load_weights
from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import find_hardware
from tpu_serve.planning.planner import Planner

COUNTERS = Path("/proc/self/io")


def read_counts():
    """Returns how many read calls this process has made, and how many bytes they have read."""
    return [int(re.search(rf"{name}: (\d+)", COUNTERS.read_text())[1]) for name in ("syscr", "rchar")]


def stage_of(model, **settings):
    config = EngineConfig(max_model_len=128, **settings)
    return Planner(Folder(model.folder), config).plan(find_hardware(config)).stages[0]


def load(stage):
    return jax.block_until_ready(load_weights(stage.sources, stage.mesh, in_place=True, show_progress=False))


@pytest.mark.skipif(not COUNTERS.exists(), reason="only Linux counts a process's reads")
@pytest.mark.parametrize("stored", [Compressed("float", "channel"), Awq(32)], ids=["fp8", "awq"])
def test_many_small_tensors_take_few_reads_however_many_devices_share_them(tmp_path, monkeypatch, stored):
    monkeypatch.setattr(reading, "GAP_BYTES", 2**12)  # scaled down to suit the tiny model
    model = tiny.write(tmp_path, stored=stored, num_experts=64, moe_intermediate_size=128)
    stage = stage_of(model, tensor_parallel_size=4, enable_expert_parallel=False)
    load(stage)  # so that nothing is left to import
    before = read_counts()
    load(stage)
    reads, size = (after - earlier for after, earlier in zip(read_counts(), before, strict=True))
    assert reads < 60  # for over 800 tensors, each of which four devices need
    assert 0.95 < size / (model.folder / "model.safetensors").stat().st_size < 1.2


def test_a_job_holds_no_more_than_its_bound(tmp_path):
    file, piece, seen = tmp_path / "file", reading.JOB_BYTES // 8, []
    with file.open("wb") as stream:
        stream.writelines(bytes([index]) * piece for index in range(32))

    def task(index):
        extent = reading.Extent(file, index * piece, (index + 1) * piece)
        return reading.Task(lambda: seen.append((index, int(reading.read(extent)[-1]))), (extent,))

    jobs = list(reading.jobs(map(task, reversed(range(32)))))
    tracemalloc.start()
    try:
        for job in jobs:
            job()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(jobs), seen) == (4, [(index, index) for index in range(32)])
    assert peak < 1.1 * reading.JOB_BYTES


@pytest.mark.skipif(not COUNTERS.exists(), reason="only Linux counts a process's reads")
def test_the_tasks_of_a_large_extent_run_side_by_side_on_one_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "JOB_BYTES", 2**18)
    file, size, together, seen = tmp_path / "file", 2**21, threading.Barrier(4, timeout=20), []
    file.write_bytes(b"".join(bytes([index]) * (size // 4) for index in range(32)))

    def task(index):
        def run():
            together.wait()
            seen.append(int(reading.read(extent)[(index % 4 + 1) * size // 4 - 1]))

        extent = reading.Extent(file, index // 4 * size, (index // 4 + 1) * size)
        return reading.Task(run, (extent,))

    jobs, before = list(reading.jobs(map(task, range(32)))), read_counts()[1]
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda job: job(), jobs))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sorted(seen) == list(range(32))
    assert read_counts()[1] - before < 8.5 * size  # each of the eight extents is read once
    assert peak < 2.5 * size  # at most two are in memory, while one ends and the next begins


def test_matrices_that_are_larger_than_a_job(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "JOB_BYTES", 1000)
    monkeypatch.setattr(sources, "MAX_VALUES_PER_TASK", 2**10)
    model = tiny.write(tmp_path, "llama", stored=Gptq(4, 32, sym=False))
    assert tiny.errors(model, model.llm(), [12]).max() < 1e-4


def test_a_file_that_shrinks_after_the_plan_is_named(tmp_path, qwen):
    model = qwen.edited(tmp_path / "model")
    stage, file = stage_of(model), model.folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"model\.safetensors has been cut short"):
        load(stage)
