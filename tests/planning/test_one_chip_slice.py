"""A single v7x chip is a slice of its own, with two devices."""

import pytest
from full_size import FP8, QWEN3_30B, write_config

from tpu_serve.config import EngineConfig
from tpu_serve.errors import ConfigError
from tpu_serve.planning.dry_run import dry_run
from tpu_serve.planning.targets import Target


@pytest.mark.parametrize("name", ["v7x:1x1x1", "tpu7x-2"])
def test_a_model_can_be_planned_for_it(tmp_path, name):
    hardware = Target.parse(name).hardware
    assert (hardware.name, hardware.count, hardware.spans_hosts) == ("v7x:1x1x1", 2, False)
    assert dry_run(str(write_config(tmp_path, QWEN3_30B, FP8)), EngineConfig(), name, False).fits


def test_v5p_has_no_such_slice():
    with pytest.raises(ConfigError, match="there are v5p:2x2x1"):
        Target.parse("v5p:1x1x1")
