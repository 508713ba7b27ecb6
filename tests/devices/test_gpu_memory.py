"""What is taken of a card, with stand-ins for NVIDIA's driver, a real shared library, and for JAX's allocator."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest
from cli.test_cli import COMMAND, execute
from full_size import FP8, GB, QWEN3_30B, plan_for

from tpu_serve import ConfigError
from tpu_serve.config import engine_config
from tpu_serve.devices import gpus
from tpu_serve.devices.cards import CARDS
from tpu_serve.devices.hardware import find_hardware
from tpu_serve.planning.advice import shortfall
from tpu_serve.planning.report import describe

TOTAL = 80 * GB
DRIVER = """
#include <cstdlib>
#include <string>
static long current = -1;
static const char* free_bytes(long device) { return getenv(("FREE_" + std::to_string(device)).c_str()); }
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return free_bytes(ordinal) ? 0 : 101; }
int cuDevicePrimaryCtxRetain(void** context, int device) { *context = (void*)((device + 1L) << 40); return 0; }
int cuCtxPushCurrent_v2(void* context) { current = ((long)context >> 40) - 1; return 0; }
int cuCtxPopCurrent_v2(void**) { current = -1; return 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) {
  if (current < 0) return 201;
  *free = atol(free_bytes(current)), *total = 80000000000;
  return 0;
}
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", path], input=DRIVER, text=True, check=True)
    return str(path)


class Host:
    """Its back end starts once, and reads the variables then, as JAX's does."""

    def __init__(self, monkeypatch, free):
        self.monkeypatch, self.devices, self.variables = monkeypatch, [], None
        self.stats = [dict(bytes_in_use=0, pool_bytes=0) for _ in free]
        for index, size in enumerate(free):
            monkeypatch.setenv(f"FREE_{index}", str(int(size * GB)))
        monkeypatch.setattr(jax, "local_devices", self.start)

    def start(self):
        if not self.devices:
            self.variables = dict(os.environ)
            fraction = float(os.environ.get(gpus.FRACTION) or os.environ.get(gpus.OLD_FRACTION, 0.75))
            kind = dict(platform="gpu", device_kind="NVIDIA RTX A6000", compute_capability="8.6", core_count=84)
            for index, stats in enumerate(self.stats):
                stats["bytes_limit"] = int(fraction * TOTAL)
                if os.environ.get(gpus.ALLOCATOR) == "cuda_async":  # as on an H100
                    stats["bytes_limit"] = 0
                    del stats["pool_bytes"]
                self.devices.append(SimpleNamespace(**kind, local_hardware_id=index, memory_stats=stats.copy))
        return self.devices

    def hold(self, size):
        """The first allocation takes the allocator's whole share."""
        self.stats[0].update(bytes_in_use=size, pool_bytes=self.stats[0]["bytes_limit"])
        self.monkeypatch.setenv("FREE_0", str(TOTAL - GB // 2 - self.stats[0]["bytes_limit"]))


@pytest.fixture
def host(driver, monkeypatch):
    monkeypatch.setattr(gpus, "DRIVER", driver)
    monkeypatch.setattr(gpus, "has_plugin", lambda: True)
    monkeypatch.setattr(gpus, "_chosen_platforms", lambda: ["cuda"])
    return lambda *free: Host(monkeypatch, free)


@pytest.fixture
def plan(tmp_path):
    def made(**settings):
        hardware = replace(find_hardware(engine_config(settings)), devices=())  # the stand-ins make no mesh
        return plan_for(tmp_path, QWEN3_30B, FP8, hardware, settings)

    return made


def taken(plan):
    assert plan.fits
    return pytest.approx(describe(plan).bytes_per_device.total, abs=GB / 100)


@pytest.mark.parametrize("utilization", [0.5, 0.9, 0.95])
def test_the_kv_cache_fills_what_jax_is_told_to_take(host, plan, utilization):
    machine = host(79.5, 3)  # the second card is another's, and not needed
    made = plan(gpu_memory_utilization=utilization)
    assert taken(made) == utilization * TOTAL == machine.stats[0]["bytes_limit"]
    assert not any("less than" in note for note in made.notes)
    assert gpus.FRACTION not in os.environ and gpus.PREALLOCATE not in machine.variables
    assert str(made.backend) == "Pallas kernels for NVIDIA RTX A6000" and not describe(made).roofline_bounds


def test_the_busiest_card_in_use_decides(host, plan):
    machine = host(79.5, 50)
    made = plan(tensor_parallel_size=2)
    assert taken(made) == 50 * GB - gpus.RESERVE
    assert machine.stats[0]["bytes_limit"] == taken(made)
    assert any("gives 48.93 GB" in note and "other programs" in note for note in made.notes)


def test_a_card_that_is_too_busy_is_refused_with_the_cause(host, plan):
    host(20)
    assert shortfall(plan()).endswith("may use 18.93 GB, as other programs and CUDA itself hold the rest")


@pytest.mark.parametrize("variable", [gpus.FRACTION, gpus.OLD_FRACTION])
def test_the_users_own_fraction_stands_and_is_named(host, plan, monkeypatch, variable):
    monkeypatch.setenv(variable, "0.6")
    machine = host(79.5)
    made = plan()
    assert taken(made) == 0.6 * TOTAL and any(variable in note for note in made.notes)
    assert len({gpus.FRACTION, gpus.OLD_FRACTION} & machine.variables.keys()) == 1  # JAX refuses both


def test_a_notebook_that_has_used_jax_already(host, plan):
    machine = host(79.5)
    machine.start()
    machine.hold(1000)
    made = plan()
    assert taken(made) == 0.75 * TOTAL and any("JAX was started with a limit" in note for note in made.notes)


def test_a_second_model_gets_what_the_first_leaves(host, plan):
    machine = host(79.5)
    plan()
    machine.hold(20 * GB)
    made = plan()
    assert taken(made) == 52 * GB and any("other arrays" in note for note in made.notes)
    machine.hold(0)
    assert taken(plan()) == 72 * GB


def test_a_cache_of_a_given_size_asks_for_an_allocator_that_takes_only_what_is_used(host, plan):
    machine = host(79.5)
    assert plan(kv_cache_memory_bytes=43 * GB).fits  # which is past 90%
    assert (machine.variables[gpus.PREALLOCATE], machine.variables[gpus.ALLOCATOR]) == ("false", "cuda_async")
    machine.stats[0]["bytes_in_use"] = 30 * GB
    machine.monkeypatch.setenv("FREE_0", str(49 * GB))
    assert plan(kv_cache_memory_bytes=10 * GB).fits and not plan(kv_cache_memory_bytes=20 * GB).fits


@pytest.mark.parametrize(
    ("stages", "asked", "value", "async_scheduling"),
    [(1, None, "1", True), (1, False, None, False), (2, False, "1", False)],
)
def test_steps_that_overlap_are_dispatched_without_holding_the_host(host, plan, stages, asked, value, async_scheduling):
    machine = host(79.5, 79.5)
    assert plan(pipeline_parallel_size=stages, async_scheduling=asked).async_scheduling == async_scheduling
    assert machine.variables.get(gpus.ASYNC_DISPATCH) == value


def test_nothing_starts_jax_before_its_share_is_set(qwen):
    program = (
        "import sys, jax; from tpu_serve import LLM; from tpu_serve.devices import hardware\n"
        "def too_late_once_started(*_): jax.config.update('jax_num_cpu_devices', 3); sys.exit(jax.device_count())\n"
        "hardware.opening_gpus = too_late_once_started\n"
        "LLM(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", program, qwen.folder], check=False).returncode == 3


def test_asking_for_a_gpu_that_is_not_there(qwen):
    status, _, said = execute(COMMAND, "plan", qwen.folder, JAX_PLATFORMS="cuda", CUDA_VISIBLE_DEVICES="")
    assert status == 2 and "Traceback" not in said and "cuda" in said.lower()


def test_without_the_driver_jaxs_limit_is_all_that_is_known(host, plan, monkeypatch):
    machine = host(79.5)
    monkeypatch.setattr(gpus, "DRIVER", "libabsent.so")
    assert taken(plan()) == 0.9 * machine.stats[0]["bytes_limit"]
    machine.stats[0].clear()
    with pytest.raises(ConfigError, match="cannot be read"):
        plan()


def test_a_card_in_the_table_is_known_by_its_name():
    device = SimpleNamespace(device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0", core_count=132)
    assert gpus.card_of(device) == CARDS["h100"]
    assert gpus.card_of(SimpleNamespace(compute_capability="gfx942")) is None


@pytest.mark.parametrize(("platforms", "lines"), [("", 1), ("cpu", 0)])
def test_an_unused_gpu_gets_one_line_unless_the_cpu_was_chosen(tmp_path, platforms, lines):
    (tmp_path / "nvidia0").touch()
    program = (
        "import sys, pathlib; sys.modules['libtpu'] = None\n"
        "from tpu_serve.config import EngineConfig; from tpu_serve.devices import attached, gpus, hardware\n"
        "attached.DEVICE_FILES, gpus.has_plugin = pathlib.Path(sys.argv[1]), lambda: False\n"
        "for _ in range(2): hardware.find_hardware(EngineConfig())"
    )
    command, variables = [sys.executable, "-c", program, tmp_path], os.environ | dict(JAX_PLATFORMS=platforms)
    said = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stderr.splitlines()
    assert len(said) == lines and all("NVIDIA GPU" in line and '".[cuda]"' in line for line in said)
