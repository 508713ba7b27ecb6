"""Writes a converted checkpoint, a part at a time. It takes its name only once it is whole."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from tqdm.auto import tqdm

from tpu_serve.checkpoint.contents import download, read_contents
from tpu_serve.checkpoint.converted import MANIFEST, Entry, Manifest, is_converted
from tpu_serve.checkpoint.folder import INDEX, SMALL_FILES, Folder
from tpu_serve.checkpoint.formats import parse_quantization
from tpu_serve.checkpoint.formats.compressed_tensors import by_channel
from tpu_serve.checkpoint.matching import Matcher
from tpu_serve.checkpoint.schemes import QUANTIZED_ON_LOAD
from tpu_serve.checkpoint.sources import MatrixSource, read_quantized
from tpu_serve.checkpoint.stored import StoredMatrix
from tpu_serve.checkpoint.tensors import Tensor
from tpu_serve.config import EngineConfig
from tpu_serve.errors import ConfigError, TpuServeError
from tpu_serve.models import parse_family
from tpu_serve.ops.backend import Backend
from tpu_serve.sharding.rules import Rules

PART_BYTES, CHUNK_BYTES = 2**30, 2**22

Arrays = dict[str, np.ndarray]


def convert(model: str, out: Path, config: EngineConfig, overwrite: bool) -> None:
    folder = Folder.find(model, config.revision, config.download_dir)
    out = out.expanduser().resolve()
    _check_target(out, folder.path.resolve(), overwrite)
    settings, contents = folder.read_json("config.json"), read_contents(folder)
    family, stored = parse_family(settings), parse_quantization(settings)
    if stored and config.quantization:
        raise ConfigError("the checkpoint is quantized already; leave --quantization unset")
    matcher = Matcher(contents, stored, config, Backend("xla", "cpu"))
    sources, _ = matcher.match(family.declare(Rules(1, 1, expert_parallel=True)), family.unused)
    download(folder)

    dtype = QUANTIZED_ON_LOAD.get(config.quantization or "")
    if dtype:
        settings["quantization_config"] = by_channel(dtype)
    arrays = _arrays(contents.tensors, _projections(sources) if dtype else {}, dtype or "", config.use_tqdm_on_load)
    with _staged(out) as staging:
        for pattern in (*SMALL_FILES, "LICENSE*", "NOTICE*"):
            for file in folder.path.glob(pattern):
                if file.is_file() and file.name not in (INDEX, MANIFEST):
                    shutil.copyfile(file, staging / file.name)
        (staging / "config.json").write_text(json.dumps(settings, indent=2))
        entries: dict[str, Entry] = {}
        for index, part in enumerate(_parts(arrays)):
            entries |= _write_part(staging, f"weights/{index:05}", part)
            part.clear()
        files = [file for file in sorted((staging / "weights").rglob("*")) if file.is_file()]
        sizes = {file.relative_to(staging).as_posix(): file.stat().st_size for file in files}
        (staging / MANIFEST).write_text(Manifest(tensors=entries, files=sizes).model_dump_json())


def _check_target(out: Path, source: Path, overwrite: bool) -> None:
    if source.is_relative_to(out):
        raise ConfigError(f"{out} is the model itself, or holds it; choose another folder")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        if not is_converted(out):
            raise ConfigError(f"{out} exists and is no converted checkpoint, so it is never replaced")
        if not overwrite:
            raise ConfigError(f"{out} exists; give --overwrite to replace it")


def _projections(sources: Any) -> dict[str, StoredMatrix]:
    matrices = (leaf for leaf in jax.tree.leaves(sources) if isinstance(leaf, MatrixSource))
    pieces = (
        piece for source in matrices if source.spec.role == "projection" for part in source.pieces for piece in part
    )
    return {piece.matrix.values.tensor.name: piece.matrix for piece in pieces}


def _arrays(
    tensors: Mapping[str, Tensor], to_quantize: Mapping[str, StoredMatrix], dtype: str, show_progress: bool
) -> Iterator[Arrays]:
    total = sum(tensor.size for tensor in tensors.values())
    with tqdm(desc="Converting", total=total, unit=" weights", unit_scale=True, disable=not show_progress) as bar:
        for name, tensor in sorted(tensors.items()):
            yield _quantized(to_quantize[name], dtype) if name in to_quantize else {name: np.array(tensor.whole())}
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
def _staged(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`. Even if the process is killed, it has no manifest until the end."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.unfinished-", dir=out.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            yield new
            os.sync()  # so that a crash cannot leave the name without the data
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
        raise TpuServeError(f"cannot write {out}: {str(error).partition(' [source')[0]}") from None
