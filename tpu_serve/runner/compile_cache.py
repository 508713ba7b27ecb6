"""Sets up JAX's persistent compilation cache, so that compiled programs are reused between starts."""

import importlib
import logging
import os
import sys
import tempfile
import zlib
from contextlib import nullcontext, suppress
from pathlib import Path

import filelock
import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

logger = logging.getLogger(__name__)

MAX_CACHE_BYTES = 4 * 2**30  # setting a limit also makes JAX lock the folder, which processes may share
# A Pallas kernel embeds the paths of the Python files that called it, so they become part of the cache key. JAX strips
# what this matches, which leaves the path within the package for tpu-serve's files, and the name for others.
PATH_PREFIX_REGEX = r"^(.*/(?=tpu_serve/)|.*/)"
ENTRY_GLOB = f"*-{'[0-9a-f]' * 64}-cache"  # a user's own folder may hold other files too
# This file lists the entries that were found intact, each with its name, size and modification time.
INTACT_LIST = "tpu-serve-intact"
# JAX compresses an entry with this module where it is installed, and otherwise with zlib.
ZSTD_MODULE, ZSTD_MAGIC = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard", b"\x28\xb5\x2f\xfd"


def enable_compile_cache() -> None:
    """Turns on the compilation cache, and removes damaged entries from it.

    The cache is in the user's cache folder, unless JAX has been given another folder or has its cache disabled.
    """
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    _set_default("jax_persistent_cache_min_compile_time_secs", 0, jax_default=1)
    _set_default("jax_hlo_source_file_canonicalization_regex", PATH_PREFIX_REGEX, jax_default=None)
    if settings["jax_compilation_cache_dir"] is None:
        _use_default_folder()
    if folder := jax.config.values["jax_compilation_cache_dir"]:
        _drop_damaged(Path(folder))


def _use_default_folder() -> None:
    """Points JAX at a size-limited folder in the user's cache, or warns if that cannot be written."""
    folder = platformdirs.user_cache_path("tpu-serve") / "programs"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _set_default("jax_compilation_cache_max_size", MAX_CACHE_BYTES, jax_default=-1)
        if jax.config.values["jax_compilation_cache_max_size"] != -1:
            _drop_unfinished(folder)
    except OSError as error:
        logger.warning("Programs cannot be cached (%s), so each start compiles them.", error)
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX looks for the folder only at its first compile


def _drop_damaged(folder: Path) -> None:
    """Deletes the entries that cannot be decompressed, because JAX never overwrites an entry that it cannot read.

    Only the entries that are new or have changed since the last check are read.
    """
    listing, known, intact = folder / INTACT_LIST, set[bytes](), set[bytes]()
    with suppress(OSError):
        known = set(listing.read_bytes().splitlines())
    for entry in folder.glob(ENTRY_GLOB):
        try:
            status = entry.stat()
            line = os.fsencode(f"{entry.name} {status.st_size} {status.st_mtime_ns}")
            if line in known or not _is_damaged(_read(entry)):
                intact.add(line)
            else:  # if another process is still writing it, that costs only a compile
                entry.unlink()
                logger.warning("The cached program %s was damaged, so it is compiled anew.", entry)
        except FileNotFoundError:  # another process has evicted it
            continue
        except OSError as error:
            logger.warning("The cached program %s cannot be checked or replaced (%s).", entry, error)
    if intact != known:
        with suppress(OSError):  # the folder may be read-only
            listing.write_bytes(b"\n".join(intact))


def _read(entry: Path) -> bytes:
    """Reads an entry, holding the lock that JAX takes when it writes to a size-limited cache."""
    is_bounded = jax.config.values["jax_compilation_cache_max_size"] != -1
    with filelock.FileLock(entry.with_name(".lockfile"), timeout=10) if is_bounded else nullcontext():
        return entry.read_bytes()


def _is_damaged(entry: bytes) -> bool:
    try:
        (importlib.import_module(ZSTD_MODULE) if entry.startswith(ZSTD_MAGIC) else zlib).decompress(entry)
    except ImportError:  # another environment wrote it, with a module that is not installed here
        return False
    except Exception:  # noqa: BLE001  (each module has an error type of its own)
        return True
    return False


def _drop_unfinished(folder: Path) -> None:
    """Deletes the entries that have no access-time file, which JAX writes last in a size-limited cache.

    JAX never replaces such an entry, and adds no further entries while one exists.
    """
    for entry in folder.glob(ENTRY_GLOB):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)


def _set_default(name: str, value: object, jax_default: object) -> None:
    """Sets a JAX option, unless the user has set it in the environment or changed it from JAX's default."""
    if name.upper() not in os.environ and jax.config.values[name] == jax_default:
        jax.config.update(name, value)
