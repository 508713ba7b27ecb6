"""Checks that the extras, the container images' pinned requirements and the chart agree with the package."""

import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(("extra", "runtime"), [("tpu", "libtpu"), ("cuda", "jax-cuda13-pjrt")])
def test_every_dependency_is_pinned_and_torch_is_not_one(extra, runtime):
    lines = (ROOT / "deploy" / f"requirements-{extra}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert runtime in pins and "torch" not in pins
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def jax_among(requirements):
    return [requirement for requirement in map(Requirement, requirements) if requirement.name == "jax"]


@pytest.mark.parametrize("extra", ["tpu", "cuda"])
def test_an_accelerators_extra_has_the_cores_lower_bound_on_jax(extra):
    """Without the bound, pip reacts to a missing accelerator runtime by trying every older release of JAX."""
    (core,), (in_extra,) = jax_among(PROJECT["dependencies"]), jax_among(PROJECT["optional-dependencies"][extra])
    assert set(core.specifier) <= set(in_extra.specifier)


def test_the_tests_install_no_tpu_compiler():
    extras = PROJECT["optional-dependencies"]
    installed = map(Requirement, [*PROJECT["dependencies"], *extras["dev"], *extras["dev-gpu"]])
    assert [
        str(requirement) for requirement in installed if requirement.name == "libtpu" or "tpu" in requirement.extras
    ] == []


def test_the_chart_names_this_version():
    chart = yaml.safe_load((ROOT / "deploy" / "helm" / "tpu-serve" / "Chart.yaml").read_text())
    assert chart["appVersion"] == PROJECT["version"]
