"""Writes a converted checkpoint, a part at a time. It takes its name only once it is whole."""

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
from tpu_serve.checkpoint.formats.compressed_tensors import by_channel
from tpu_serve.checkpoint.matching import Matcher
from tpu_serve.checkpoint.sources import MatrixSource, Piece, read_quantized
from tpu_serve.checkpoint.stored import StoredMatrix
from tpu_serve.config import EngineConfig
from tpu_serve.errors import CheckpointError, ConfigError, TpuServeError
from tpu_serve.operands.weight import QUANTIZED_ON_LOAD
from tpu_serve.sharding.rules import ShardingRules

logger = logging.getLogger(__name__)

PART_BYTES, CHUNK_BYTES = 2**30, 2**22
COMPANIONS = (*SMALL_FILES, "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*")

Arrays = dict[str, np.ndarray]


def convert(model: str, out: Path, config: EngineConfig, overwrite: bool) -> None:
    folder = Folder.find(model, config.revision, config.download_dir)
    out = Path(os.path.expanduser(out)).resolve()  # noqa: PTH111  (Path's own raises for an unknown user)
    if folder.path.resolve().is_relative_to(out):
        raise ConfigError(f"{out} is the model itself, or holds it; choose another folder")
    _check_target(out, overwrite)
    description = read_description(folder)
    contents = description.contents
    assert contents  # only dummy weights have none
    settings, family, stored = description.settings, description.family, description.quantization
    for note in description.notes:
        logger.warning(note)
    if stored and config.quantization:
        raise ConfigError("the checkpoint is quantized already; leave --quantization unset")
    matcher = Matcher(contents, stored)
    sources, _ = matcher.match(
        family.declare(ShardingRules(1, 1, expert_parallel=True)),
        family.unused,
        config,
        choose_backend("xla", "cpu", "cpu"),
    )
    download(folder)

    dtype = QUANTIZED_ON_LOAD.get(config.quantization or "")
    if dtype:
        settings["quantization_config"] = by_channel(dtype)
    pieces = list(_pieces(sources))
    for _, piece in pieces:
        piece.matrix.verify(piece.expert)
    projections = {piece.matrix.values.tensor.name: piece.matrix for role, piece in pieces if role == "projection"}
    arrays = _arrays(contents.tensors, matcher.used, projections if dtype else {}, dtype or "", config.use_tqdm_on_load)
    # Orbax cannot be interrupted. On a thread of its own, it ends its part before the folder is removed.
    with _staged(out, overwrite) as staging, ThreadPoolExecutor(1) as writer:
        for name in _companions(folder.path) - {INDEX, MANIFEST}:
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


def _companions(folder: Path) -> set[str]:
    found = (file for pattern in COMPANIONS for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix() for file in found}


def _check_target(out: Path, overwrite: bool) -> None:
    if out.is_mount():
        raise ConfigError(f"{out} is a mount point, which cannot be renamed into place; give a folder inside it")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    try:
        ours = read_manifest(Folder(out)).files.keys() | _companions(out)
    except CheckpointError:
        raise ConfigError(f"{out} exists and is no converted checkpoint, so it is never replaced") from None
    if others := {file.relative_to(out).as_posix() for file in out.rglob("*") if not file.is_dir()} - ours:
        raise ConfigError(f"{out} also holds {min(others)}, so it is never replaced")
    if not overwrite:
        raise ConfigError(f"{out} exists; give --overwrite to replace it")


def _pieces(sources: Any) -> Iterator[tuple[str, Piece]]:
    for source in jax.tree.leaves(sources):
        if isinstance(source, MatrixSource):
            yield from ((source.spec.role, piece) for part in source.pieces for piece in part)


def _arrays(
    tensors: Mapping[str, Tensor], used: Set[str], to_quantize: Mapping[str, StoredMatrix], dtype: str, show: bool
) -> Iterator[Arrays]:
    total = sum(tensor.size for tensor in tensors.values())
    with tqdm(desc="Converting", total=total, unit=" weights", unit_scale=True, disable=not show) as bar:
        for name, tensor in sorted(tensors.items()):
            if name in to_quantize:
                yield _quantized(to_quantize[name], dtype)
            else:
                array = tensor.whole()
                if name in used and not np.isfinite(array).all():
                    raise CheckpointError(f"{name} holds NaN or infinity")
                yield {name: array}
            bar.update(tensor.size)


def _quantized(matrix: StoredMatrix, dtype: str) -> Arrays:
    """With the same code as quantizing while loading, and in the tensor's own orientation."""
    tensor, form = matrix.values
    each = (read_quantized(matrix, expert, range(form.shape[1]), dtype) for expert in range(form.shape[0]))
    stacks = (np.stack(arrays).swapaxes(1, 2 if form.transposed else 1) for arrays in zip(*each, strict=True))
    values, scales = (stack if len(tensor.shape) == 3 else stack[0] for stack in stacks)
    return {tensor.name: values, f"{tensor.name}_scale": scales}


def _parts(arrays: Iterator[Arrays]) -> Iterator[Arrays]:
    part, size = Arrays(), 0
    for some in arrays:
        part |= some
        size += sum(array.nbytes for array in some.values())
        if size >= PART_BYTES:
            yield part
            part, size = {}, 0
    if part:
        yield part


def _write_part(root: Path, name: str, arrays: Arrays) -> dict[str, Entry]:
    matrices = {key: array.reshape(-1, array.shape[-1] if array.ndim else 1) for key, array in arrays.items()}
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        chunked = dict.fromkeys(matrices, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))
        checkpointer.save(root / name, args=ocp.args.StandardSave(matrices, save_args=chunked))
    for mark in (root / name).glob("commit_success.txt"):
        mark.write_text("")  # it names the writer's own folders, which should not travel with the model
    return {key: Entry(part=name, dtype=array.dtype.name, shape=array.shape) for key, array in arrays.items()}


@contextmanager
def _scratch_beside(out: Path) -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.unfinished-", dir=out.parent))
    try:
        yield scratch
    except BaseException:
        # After one write has failed, those still under way make their folders anew.
        for _ in range(30):
            shutil.rmtree(scratch, ignore_errors=True)
            time.sleep(1)
            if not scratch.exists():
                break
        raise
    shutil.rmtree(scratch)


@contextmanager
def _staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside `out`. Even if the process is killed, it has no manifest until the end."""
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
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(code[1])) if code else str(error).partition(" [source")[0]
