"""Implements `tpu-serve convert`, which rewrites a checkpoint in the format that `files/converted.py` describes.

The output is written to a hidden folder, about a gigabyte at a time, and is renamed into place once it is complete.
"""

import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from tqdm.auto import tqdm

from tpu_serve.backends import choose_backend
from tpu_serve.checkpoint.description import read_description
from tpu_serve.checkpoint.files.contents import download
from tpu_serve.checkpoint.files.converted import MANIFEST, Entry, Manifest, is_converted, read_manifest
from tpu_serve.checkpoint.files.folder import INDEX, SMALL_FILES, Folder
from tpu_serve.checkpoint.files.tensors import Tensor
from tpu_serve.checkpoint.formats.compressed_tensors import per_channel_config
from tpu_serve.checkpoint.matching import Matcher
from tpu_serve.checkpoint.sources import MatrixSource
from tpu_serve.checkpoint.stored import StoredMatrix
from tpu_serve.config import EngineConfig
from tpu_serve.errors import CheckpointError, ConfigError, TpuServeError
from tpu_serve.operands.weight import QUANTIZED_ON_LOAD
from tpu_serve.sharding.rules import ShardingRules

logger = logging.getLogger(__name__)

PART_BYTES, CHUNK_BYTES = 2**30, 2**22
AUXILIARY_FILES = (*SMALL_FILES, "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*")

Arrays = dict[str, np.ndarray]


def convert(model: str, out: Path, config: EngineConfig, overwrite: bool) -> None:
    """Converts `model` into the folder `out`, quantizing its projections if `config.quantization` is set."""
    folder = Folder.find(model, config.revision, config.download_dir)
    out = Path(os.path.expanduser(out)).resolve()  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    if folder.path.resolve().is_relative_to(out):
        raise ConfigError(f"{out} is the model itself, or holds it; choose another folder")
    _check_target(out, overwrite)
    description = read_description(folder)
    contents = description.contents
    assert contents  # only dummy weights have none
    settings, family, quantization = description.settings, description.family, description.quantization
    for note in description.notes:
        logger.warning(note)
    if quantization and config.quantization:
        raise ConfigError("the checkpoint is quantized already; leave --quantization unset")
    matcher = Matcher(contents, quantization)
    sources, _ = matcher.match(
        family.declare(ShardingRules(1, 1, expert_parallel=True)),
        family.unused,
        config,
        choose_backend("xla", "cpu", "cpu"),
    )
    download(folder)

    dtype = QUANTIZED_ON_LOAD.get(config.quantization or "")
    if dtype:
        settings["quantization_config"] = per_channel_config(dtype)
    projections: dict[str, StoredMatrix] = {}
    for role, expert, matrix in _stored_matrices(sources):
        matrix.verify(expert)
        if role == "projection":
            projections[matrix.values.tensor.name] = matrix
    arrays = _arrays(contents.tensors, matcher.used, projections if dtype else {}, dtype or "", config.use_tqdm_on_load)
    # Orbax cannot be interrupted, so it runs on another thread and finishes its part before the folder is removed.
    with _staged(out, overwrite) as staging, ThreadPoolExecutor(1) as writer:
        for name in _auxiliary_files(folder.path) - {INDEX, MANIFEST}:
            (staging / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder.path / name, staging / name)
        (staging / "config.json").write_text(json.dumps(settings, indent=2))
        entries: dict[str, Entry] = {}
        for index, part in enumerate(_parts(arrays)):
            entries |= writer.submit(_write_part, staging, f"weights/{index:05}", part).result()
            part.clear()
        files = [file for file in sorted((staging / "weights").rglob("*")) if file.is_file()]
        sizes = {file.relative_to(staging).as_posix(): file.stat().st_size for file in files}
        (staging / MANIFEST).write_text(Manifest(tensors=entries, files=sizes).model_dump_json())


def _auxiliary_files(folder: Path) -> set[str]:
    """Returns the files that accompany the weights: configs, the tokenizer, chat templates and licences."""
    found = (file for pattern in AUXILIARY_FILES for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix() for file in found}


def _check_target(out: Path, overwrite: bool) -> None:
    """Refuses `out` unless it is absent, empty, or holds only a converted checkpoint that may be overwritten."""
    if out.is_mount():
        raise ConfigError(f"{out} is a mount point, which cannot be renamed into place; give a folder inside it")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    try:
        replaceable = read_manifest(Folder(out)).files.keys() | _auxiliary_files(out)
    except CheckpointError:
        raise ConfigError(f"{out} exists and is no converted checkpoint, so it is never replaced") from None
    if others := {file.relative_to(out).as_posix() for file in out.rglob("*") if not file.is_dir()} - replaceable:
        raise ConfigError(f"{out} also holds {min(others)}, so it is never replaced")
    if not overwrite:
        raise ConfigError(f"{out} exists; give --overwrite to replace it")


def _stored_matrices(sources: Any) -> Iterator[tuple[str, int, StoredMatrix]]:
    """Yields the role, the expert's number and the stored matrix of every projection of every expert."""
    for source in jax.tree.leaves(sources):
        if isinstance(source, MatrixSource):
            for by_expert in source.matrices:
                yield from ((source.spec.role, expert, matrix) for expert, matrix in enumerate(by_expert))


def _arrays(
    tensors: Mapping[str, Tensor], used: Set[str], to_quantize: Mapping[str, StoredMatrix], dtype: str, show: bool
) -> Iterator[Arrays]:
    """Yields the arrays to write for each tensor: the tensor itself, or its quantized values and their scales."""
    total = sum(tensor.size for tensor in tensors.values())
    with tqdm(desc="Converting", total=total, unit=" weights", unit_scale=True, disable=not show) as bar:
        for name, tensor in sorted(tensors.items()):
            if name in to_quantize:
                yield _quantized(to_quantize[name], dtype)
            else:
                array = tensor.read_all()
                if name in used and not np.isfinite(array).all():
                    raise CheckpointError(f"{name} holds NaN or infinity")
                yield {name: array}
            bar.update(tensor.size)


def _quantized(matrix: StoredMatrix, dtype: str) -> Arrays:
    """Quantizes a tensor exactly as loading would, and keeps the orientation that it has in the source."""
    tensor, (experts, outputs, _), transposed, _ = matrix.values
    by_expert = (matrix.read_and_quantize(expert, range(outputs), dtype) for expert in range(experts))
    stacks = (np.stack(arrays).swapaxes(1, 2 if transposed else 1) for arrays in zip(*by_expert, strict=True))
    values, scales = (stack if len(tensor.shape) == 3 else stack[0] for stack in stacks)
    return {tensor.name: values, f"{tensor.name}_scale": scales}


def _parts(arrays: Iterator[Arrays]) -> Iterator[Arrays]:
    """Groups the arrays into parts of about `PART_BYTES` each."""
    part, size = Arrays(), 0
    for tensor_arrays in arrays:
        part |= tensor_arrays
        size += sum(array.nbytes for array in tensor_arrays.values())
        if size >= PART_BYTES:
            yield part
            part, size = {}, 0
    if part:
        yield part


def _write_part(root: Path, name: str, arrays: Arrays) -> dict[str, Entry]:
    """Writes one Orbax checkpoint, and returns the manifest's entries for its tensors."""
    matrices = {key: array.reshape(-1, array.shape[-1] if array.ndim else 1) for key, array in arrays.items()}
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        chunked = dict.fromkeys(matrices, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))
        checkpointer.save(root / name, args=ocp.args.StandardSave(matrices, save_args=chunked))
    for marker in (root / name).glob("commit_success.txt"):
        marker.write_text("")  # Orbax writes local paths here, which should not be distributed with the model
    return {key: Entry(part=name, dtype=array.dtype.name, shape=array.shape) for key, array in arrays.items()}


@contextmanager
def _scratch_beside(out: Path) -> Iterator[Path]:
    """Yields a hidden temporary folder beside `out`, and removes it afterwards."""
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.unfinished-", dir=out.parent))
    try:
        yield scratch
    except BaseException:
        # After one write has failed, the writes that are still running create their folders again.
        for _ in range(30):
            shutil.rmtree(scratch, ignore_errors=True)
            time.sleep(1)
            if not scratch.exists():
                break
        raise
    shutil.rmtree(scratch)


@contextmanager
def _staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a hidden folder to write into, and renames it to `out` if the block succeeds.

    The caller writes the manifest last, so a killed process leaves nothing behind that would load.
    """
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with _scratch_beside(out) as scratch:
            new, old = scratch / "new", scratch / "old"
            new.mkdir()
            yield new
            os.sync()  # so that a crash cannot leave the name without the data
            _check_target(out, overwrite)  # again, as hours may have passed
            try:
                if is_converted(out):
                    out.rename(old)
                new.rename(out)
            finally:
                if old.exists() and not out.exists():
                    old.rename(out)
    except TpuServeError:
        raise
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise TpuServeError(f"cannot write {out}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    """Extracts the operating system's reason from one of TensorStore's long error messages."""
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(code[1])) if code else str(error).partition(" [source")[0]
