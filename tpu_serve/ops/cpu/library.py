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
from pathlib import Path

import jax
import jaxlib
import platformdirs

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
HANDLERS = ("tpu_serve_grouped_matmul", "tpu_serve_paged_attention")
FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w")
AVX2_FLAGS = {"__AVX2__": "-mavx2", "__FMA__": "-mfma", "__F16C__": "-mf16c"}


@functools.cache
def register() -> str | None:
    """Makes the kernels known to XLA. Returns what stood in the way, if anything did."""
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
    return None


def _vector_flags(compiler: list[str]) -> list[str]:
    """Named flags rather than -march=native, so that machines which share a cache get builds that they can run."""
    probe = [*compiler, "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    macros = subprocess.run(probe, capture_output=True, text=True, check=False).stdout
    return list(AVX2_FLAGS.values()) if all(macro in macros for macro in AVX2_FLAGS) else []


def _load(command: list[str]) -> ctypes.CDLL:
    sources = [path.read_text() for path in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")])]
    key = hashlib.sha256(repr((sources, command, jaxlib.__version__, os.uname().machine)).encode()).hexdigest()
    cached = platformdirs.user_cache_path("tpu-serve") / f"cpu-kernels-{key[:16]}.so"
    try:
        return ctypes.CDLL(str(cached))
    except OSError:  # absent or damaged
        logger.info("Compiling the CPU kernels; this happens once.")
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=cached.parent)
    except OSError as error:
        logger.warning("The CPU kernels cannot be cached (%s), so each start compiles them.", error)
        workspace = tempfile.TemporaryDirectory()
        cached = Path(workspace.name, cached.name)
    with workspace as folder:
        built = Path(folder, "built.so")
        arguments = ["-I", jax.ffi.include_dir(), str(SOURCES / "handlers.cc"), "-o", str(built)]
        subprocess.run([*command, *arguments], capture_output=True, text=True, check=True)
        built.replace(cached)  # atomic, so processes may race
        return ctypes.CDLL(str(cached))
