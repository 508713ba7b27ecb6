"""Compiles a function for one TPU device, without one, and counts what its Pallas kernels execute for given integers.

Import this before jax: the compiler reads its flags once.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

DUMP = tempfile.TemporaryDirectory()
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v6e-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    LIBTPU_INIT_ARGS=f"--xla_jf_dump_to={DUMP.name} --xla_jf_dump_llo_text --xla_jf_dump_llo_pass_label_regex=post-ra",
)

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.core import Literal
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from listing import Counts, Machine

from tpu_serve.devices.chips import CHIPS

TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "v7x": "tpu7x:2x2x1"}
DELAY_SLOTS = {"v5e": 4, "v6e": 4, "v7x": 6}
KERNEL_CALLS = ("pallas_call", "mpmd_map")


@dataclass
class Cost:
    counts: Counts
    vmem_bytes: int  # of the kernel that takes the most


@cache
def mesh_of(chip: str) -> Mesh:
    return Mesh(np.array(topologies.get_topology_desc(TOPOLOGIES[chip], "tpu").devices[:1]), ("model",))


def measure(chip: str, function: Callable[..., Any], *arguments: Any, donated: tuple[int, ...] = ()) -> Cost:
    """Arguments that steer the kernels are numpy arrays, and the others are abstract."""
    mesh = mesh_of(chip)
    everywhere = NamedSharding(mesh, PartitionSpec())
    abstract = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=everywhere), arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(function, donate_argnums=donated).trace(*abstract)
        lowered = traced.lower()
    shutil.rmtree(DUMP.name)
    Path(DUMP.name).mkdir()
    # With all VMEM left to the kernels, XLA moves no operand there, which their counts would not see.
    program = lowered.compile({"xla_tpu_scoped_vmem_limit_kib": CHIPS[chip].vmem_bytes // 1024}).as_text()

    calls = [line for line in program.splitlines() if '"tpu_custom_call"' in line]
    known = [leaf if isinstance(leaf, np.ndarray) else None for leaf in jax.tree.leaves(arguments)]
    operands: list[list[Any]] = []
    _evaluate(traced.jaxpr, known, operands)
    counts = Counts()
    for call, values in zip(calls, operands, strict=True):
        (path,) = _listings(re.findall(r"%(\S+) =", call)[0])
        integers = {index: np.ravel(value) for index, value in enumerate(values) if value is not None}
        counts += Machine(integers).run(path.read_text(), DELAY_SLOTS[chip])
    used = [re.findall(r'"used_scoped_memory_configs":\[[^]]*"size":"(\d+)"', call) or [0] for call in calls]
    return Cost(counts, max(int(sizes[0]) for sizes in used))


def _listings(name: str) -> Iterator[Path]:
    pattern = rf"\d+-{re.escape(name)}-\d+-packed-bundles-post-ra\.txt"
    return (path for path in Path(DUMP.name).iterdir() if re.fullmatch(pattern, path.name))


def _evaluate(program: Any, arguments: list[Any], operands: list[list[Any]]) -> list[Any]:
    """Runs the small integer operations whose inputs are known, and notes what each kernel is given."""
    values = dict(zip(program.jaxpr.constvars + program.jaxpr.invars, list(program.consts) + arguments, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values.get(variable)

    for equation in program.jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(variable) for variable in equation.invars]
        if name in KERNEL_CALLS:
            operands.append(inputs)
            continue
        if name == "jit":
            outputs = _evaluate(equation.params["jaxpr"], inputs, operands)
        elif name == "with_memory_space_constraint":
            outputs = inputs
        elif all(value is not None for value in inputs):
            params = {key: None if "sharding" in key else value for key, value in equation.params.items()}
            outputs = equation.primitive.bind(*inputs, **params)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
        else:
            continue
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in program.jaxpr.outvars]
