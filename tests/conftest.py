import atexit
import gc
import os
import shutil
import tempfile
from contextlib import nullcontext

# Before JAX is imported. libtpu would otherwise ask a cloud metadata server who it is.
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    PJRT_NPROC="16",  # the strict interpreter holds threads while it waits, and hangs with too few
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v6e-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
if "TESTS_SHARE_PROGRAMS" not in os.environ:  # many tests compile the same ones; workers and servers inherit this
    os.environ.update(
        TESTS_SHARE_PROGRAMS="1",
        JAX_COMPILATION_CACHE_DIR=tempfile.mkdtemp(prefix="tpu-serve-tests-"),
        JAX_COMPILATION_CACHE_MAX_SIZE=str(2**32),  # so that JAX locks the folder, and reads no half-written entry
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.3",
    )
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)

import jax
import pytest
import servers
import tiny
from formats import Compressed
from jax.experimental.pallas import tpu as pltpu

from tpu_serve.backends import choose_backend, xla
from tpu_serve.backends.gpu import GpuBackend
from tpu_serve.backends.reference import REFERENCES
from tpu_serve.devices.cards import CARDS

gc.set_threshold(100_000)  # tracing makes many objects, and each full collection walks all of torch

AS_USERS_COMPILE = {"tpu", "cuda", "real_model", "optimized"}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """For a tiny model, most of the time would go to LLVM's optimizer. A test's own processes inherit the choice."""
    quick = AS_USERS_COMPILE.isdisjoint(mark.name for mark in item.iter_markers())
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def qwen_fp8(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("qwen_fp8"), stored=Compressed("float", "channel"))


@pytest.fixture(scope="session")
def llm(qwen):
    """Shared by many tests, so each one also shows that the earlier ones left the engine usable."""
    with qwen.llm() as engine:
        yield engine


@pytest.fixture(scope="session")
def long_qwen(qwen, tmp_path_factory):
    """The same weights, with room for a stream to outlast a test."""
    return qwen.edited(tmp_path_factory.mktemp("long") / "qwen", lambda c: c.update(max_position_embeddings=8192))


@pytest.fixture(scope="session")
def server(long_qwen):
    """Shared by many tests too. At the end its log must show no compile, no key, no prompt and no traceback."""
    flags = ["--served-model-name", "tiny", "alias", "--api-key", "other-key", servers.KEY, "--enable-log-requests"]
    limits = ["--max-num-seqs", "4", "--max-num-batched-tokens", "16", "--max-request-bytes", "2M"]
    with servers.Server(long_qwen.folder, *flags, *limits, JAX_LOG_COMPILES="1") as running:
        yield running.ready()
        assert running.stop() == 0
    warm_up, _, serving = running.log.partition("Ready.\n")
    assert "Compiling" in warm_up
    assert [word for word in ("Compiling", servers.KEY, servers.PROMPT, "Traceback") if word in serving] == []


@pytest.fixture(params=["pallas", "triton", "native", "xla", "xla in a TPU's layouts", "reference"])
def backend(request):
    """Each back end in turn, and then the implementations that stand behind the TPU's kernels, in its layouts.

    The TPU's kernels run in the strict interpreter, where fresh memory is NaN and bounds are checked.
    """
    tpu = choose_backend("pallas", "cpu", "cpu")
    chosen = {
        "pallas": lambda: tpu,
        "triton": lambda: GpuBackend("cpu", card=CARDS["l4"]),  # a card that multiplies both 8-bit types
        "native": lambda: choose_backend("auto", "cpu", "cpu"),
        "xla": lambda: choose_backend("xla", "cpu", "cpu"),
        "xla in a TPU's layouts": lambda: tpu.preferring(*xla.IMPLEMENTATIONS),
        "reference": lambda: tpu.preferring(*REFERENCES),
    }[request.param]()
    assert request.param.split()[0] in chosen.implementation("grouped_matmul").provider.lower()
    strict = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")
    with pltpu.force_tpu_interpret_mode(strict) if request.param == "pallas" else nullcontext():
        yield chosen
