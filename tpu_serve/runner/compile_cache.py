"""Keeps compiled programs between starts, in JAX's persistent cache."""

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

MOST_BYTES = 4 * 2**30  # a limit also makes JAX lock the folder, which processes may share
# A Pallas kernel embeds the paths of the Python files that called it, and so they enter the program's key. Of our own
# files the path within the package is kept, and of others the name.
INSTALL_PATH = r"^(.*/(?=tpu_serve/)|.*/)"
ENTRIES = f"*-{'[0-9a-f]' * 64}-cache"  # a user's own folder may hold other files too
INTACT_LIST = "tpu-serve-intact"  # has a line for each entry that was found intact: its name, size and date
# JAX compresses an entry with this module where it is installed, and otherwise with zlib.
ZSTD_MODULE, ZSTD_MAGIC = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard", b"\x28\xb5\x2f\xfd"


def keep_programs() -> None:
    """In the user's cache folder, unless JAX has been given another or told to keep none."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    _default("jax_persistent_cache_min_compile_time_secs", 0, jaxs_own=1)
    _default("jax_hlo_source_file_canonicalization_regex", INSTALL_PATH, jaxs_own=None)
    if settings["jax_compilation_cache_dir"] is None:
        _use_own_folder()
    if folder := jax.config.values["jax_compilation_cache_dir"]:
        _drop_damaged(Path(folder))


def _use_own_folder() -> None:
    folder = platformdirs.user_cache_path("tpu-serve") / "programs"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _default("jax_compilation_cache_max_size", MOST_BYTES, jaxs_own=-1)
        if jax.config.values["jax_compilation_cache_max_size"] != -1:
            _drop_unfinished(folder)
    except OSError as error:
        logger.warning("Programs cannot be cached (%s), so each start compiles them.", error)
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX looks for the folder only at its first compile


def _drop_damaged(folder: Path) -> None:
    """JAX never overwrites an entry that it cannot read. Only entries that are new or have changed are read here."""
    listing, known, intact = folder / INTACT_LIST, set[bytes](), set[bytes]()
    with suppress(OSError):
        known = set(listing.read_bytes().splitlines())
    for entry in folder.glob(ENTRIES):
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
    """Under the lock that JAX holds while it writes to a bounded cache."""
    is_bounded = jax.config.values["jax_compilation_cache_max_size"] != -1
    with filelock.FileLock(entry.with_name(".lockfile"), timeout=10) if is_bounded else nullcontext():
        return entry.read_bytes()


def _is_damaged(entry: bytes) -> bool:
    try:
        (importlib.import_module(ZSTD_MODULE) if entry.startswith(ZSTD_MAGIC) else zlib).decompress(entry)
    except ImportError:  # it is another environment's
        return False
    except Exception:  # noqa: BLE001  (each module has an error type of its own)
        return True
    return False


def _drop_unfinished(folder: Path) -> None:
    """A bounded cache dates each entry once it is written. JAX never replaces an undated one, and adds no more."""
    for entry in folder.glob(ENTRIES):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)


def _default(name: str, value: object, jaxs_own: object) -> None:
    if name.upper() not in os.environ and jax.config.values[name] == jaxs_own:
        jax.config.update(name, value)
