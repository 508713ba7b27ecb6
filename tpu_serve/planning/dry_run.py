"""`tpu-serve plan`: the report for a model on this machine, or on hardware that is absent."""

from dataclasses import replace

from tpu_serve.checkpoint.files.contents import has_weights
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import find_hardware
from tpu_serve.planning.advice import alternatives, propose, shortfall
from tpu_serve.planning.compiling import compile_all
from tpu_serve.planning.planner import Planner
from tpu_serve.planning.report import PlanReport, describe
from tpu_serve.planning.targets import Target


def dry_run(model: str, config: EngineConfig, target_name: str | None, compiles: bool) -> PlanReport:
    target = None if target_name is None else Target.parse(target_name)
    hardware = find_hardware(config) if not target else target.for_compiler() if compiles else target.hardware
    folder, notes = Folder.find(model, config.revision, config.download_dir), []
    if config.load_format != "dummy" and not has_weights(folder):
        config = config.model_copy(update={"load_format": "dummy"})
        notes.append("The folder has no weights, so this rests on config.json alone.")
    if target and hardware.card:
        notes.append(f"Each card of {hardware.name} is taken to be {hardware.card.name}.")
    if config.num_processes > 1:
        notes.append("num_processes has no effect on a plan; --target says how many devices there are.")

    planner = Planner(folder, config)
    if "tensor_parallel_size" in config.model_fields_set:
        plan = planner.plan(hardware)
    else:
        plan = propose(planner, hardware)
        notes += ["The layout is a proposal; give its flags to the server."] * (hardware.count > 1)
    report = replace(describe(plan), notes=[*notes, *plan.notes])
    if not plan.fits:
        larger = [other.hardware for other in target.larger()] if target else []
        return replace(report, problem=shortfall(plan), alternatives=alternatives(planner, plan, larger))
    return replace(report, compiled=compile_all(plan, config.use_tqdm_on_load)) if compiles else report
