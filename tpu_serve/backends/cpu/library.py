"""Compiles the native kernels on first use, into the user's cache, so that the wheel stays pure Python."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import jax
import jaxlib
import platformdirs

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
HANDLERS = ("tpu_serve_grouped_matmul", "tpu_serve_paged_attention")
FLAGS = ("-std=c++17", "-O2", "-DNDEBUG", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w")
VECTOR_FEATURES = (("avx2", "fma", "f16c"), ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16"))


def register() -> str | None:
    """Builds the kernels if needed and registers them with XLA. Returns None, or else why that failed."""
    return found if isinstance(found := _registered(), str) else None


def bfloat16_step() -> int:
    """Returns the number that must divide a quantization block for bfloat16 arithmetic. 0 if this build has none."""
    return 0 if isinstance(found := _registered(), str) else found.tpu_serve_bfloat16_step()


@functools.cache
def _registered() -> ctypes.CDLL | str:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
    compiler = next((command for command in candidates if command and shutil.which(command[0])), None)
    if compiler is None:
        return "No C++ compiler was found (install g++ or clang++, or set CXX)"
    try:
        library = _load([*compiler, *FLAGS, *_vector_flags(compiler)])
    except subprocess.CalledProcessError as error:
        reason = next((line for line in error.stderr.splitlines() if "error" in line), f"status {error.returncode}")
        return f"{compiler[0]} could not build the CPU kernels ({reason})"
    except OSError as error:
        return f"The CPU kernels could not be loaded ({error})"
    for name in HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def _vector_flags(compiler: list[str]) -> list[str]:
    """Returns the flags for this CPU's vector extensions.

    They are named, unlike -march=native, so that the cache's key tells apart the machines that share the cache.
    """
    probe = [*compiler, "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    macros = subprocess.run(probe, capture_output=True, text=True, check=False).stdout
    levels = takewhile(lambda level: all(f"__{name.upper()}__" in macros for name in level), VECTOR_FEATURES)
    return [f"-m{name}" for level in levels for name in level]


def _load(command: list[str]) -> ctypes.CDLL:
    """Loads the library from the cache, after compiling it if it is not there."""
    sources = [path.read_text() for path in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")])]
    key = hashlib.sha256(repr((sources, command, jaxlib.__version__, os.uname().machine)).encode()).hexdigest()
    folder, stem = platformdirs.user_cache_path("tpu-serve"), f"cpu-kernels-{key[:16]}"
    for cached in folder.glob(f"{stem}-*.so"):
        with suppress(OSError):
            if cached.name == _name(stem, cached):
                return ctypes.CDLL(str(cached))
    logger.info("Compiling the CPU kernels; this happens once.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=folder)
    except OSError as error:
        logger.warning("The CPU kernels cannot be cached (%s), so each start compiles them.", error)
        workspace = tempfile.TemporaryDirectory()
        folder = Path(workspace.name)
    with workspace:
        built = Path(workspace.name, "built.so")
        arguments = ["-I", jax.ffi.include_dir(), str(SOURCES / "handlers.cc"), "-o", str(built)]
        subprocess.run([*command, *arguments], capture_output=True, text=True, check=True)
        return ctypes.CDLL(str(built.replace(folder / _name(stem, built))))  # atomic, so processes may race


def _name(stem: str, library: Path) -> str:
    """Returns a file name with a digest of the content, since loading a truncated library kills the process."""
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"
