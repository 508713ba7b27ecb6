"""Start-up, which is the same on every host: plan, check the kernels, download, and load.

Between these phases the hosts wait for each other, and confirm that they have the same settings, model and plan.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from tpu_serve.checkpoint.files.contents import download
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.files.tensors import Contents
from tpu_serve.config import EngineConfig
from tpu_serve.planning.advice import fitting_plan
from tpu_serve.planning.planner import Planner
from tpu_serve.planning.report import summary
from tpu_serve.runner import runner
from tpu_serve.runner.compile_cache import enable_compile_cache
from tpu_serve.runner.hosts.group import Hosts
from tpu_serve.runner.self_check import check_kernels
from tpu_serve.runner.worker import Worker

logger = logging.getLogger(__name__)

PER_HOST_SETTINGS = {"process_id", "coordinator_address", "revision", "download_dir", "use_tqdm_on_load"}
SAMPLED_TENSORS, SAMPLED_VALUES = 16, 64
CHECKED_PLATFORMS = ("tpu", "gpu")  # on a CPU the kernels are interpreted, which the tests cover


class Startup:
    """Constructing it makes the plan, and reads no weights. `load` does the rest."""

    def __init__(self, model: str, config: EngineConfig, hosts: Hosts) -> None:
        self._hosts = hosts
        self.folder = Folder.find(model, config.revision, config.download_dir)
        planner = Planner(self.folder, config)
        self._contents = planner.contents
        self._agree(lambda: _versions() | config.model_dump(exclude=PER_HOST_SETTINGS) | _model(planner))
        self.plan = fitting_plan(planner, hosts.find_hardware())
        self._agree(lambda: {"the plan": summary(self.plan), "the image processor": self.plan.image_config})

    def load(self) -> Worker:
        plan = self.plan
        for note in (summary(plan), *plan.notes):
            logger.info(note)
        enable_compile_cache()
        if plan.backend.platform in CHECKED_PLATFORMS:
            check_kernels(plan)
        if contents := self._contents:
            download(self.folder)
            self._agree(lambda: {"a sample of the weights": _sample(contents)})
        worker = Worker(plan)
        self._agree(dict)  # a barrier: wait until every host has loaded
        return worker

    def _agree(self, facts: Callable[[], dict[str, Any]]) -> None:
        if self._hosts.is_multi_host:
            self._hosts.agree(facts())


def follow(model: str, config: EngineConfig, on_ready: Callable[[Hosts], None] = lambda _: None) -> None:
    """Runs a host other than host 0: starts up, and then carries out host 0's commands until it closes."""
    hosts = Hosts(config)
    with hosts.failing_together():
        worker = Startup(model, config, hosts).load()
        on_ready(hosts)
        logger.info("Following host 0.")
        runner.follow(worker, hosts)


def _versions() -> dict[str, Any]:
    return {f"the version of {name}": version(name) for name in ("tpu-serve", "jax", "jaxlib")}


def _model(planner: Planner) -> dict[str, Any]:
    """Identifies the model by its content, since hosts may keep it under different paths."""
    tensors = planner.contents.tensors.values() if planner.contents else ()
    headers = sorted((tensor.name, tensor.dtype, tensor.shape) for tensor in tensors)
    return {f"the model's {name}": value for name, value in planner.family} | {
        "the model's family": planner.family.model_type,
        "the digest of the headers": _digest(json.dumps(headers)),
    }


def _sample(contents: Contents) -> str:
    """Returns a digest of a few weights, which alone tells apart two fine-tunes of one model."""
    names = sorted(contents.tensors)
    tensors = [contents.tensors[name] for name in names[:: max(len(names) // SAMPLED_TENSORS, 1)]]
    return _digest("".join(t.flat(0, min(t.size, SAMPLED_VALUES)).tobytes().hex() for t in tensors if t.size))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
