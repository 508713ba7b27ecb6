"""Keeps compiled programs between starts, in JAX's persistent cache."""

import functools
import logging
import os
import tempfile
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

logger = logging.getLogger(__name__)

MOST_BYTES = 4 * 2**30  # a limit also makes JAX lock the folder, which processes may share
# A Pallas kernel embeds the paths of the Python files that called it, and so they enter the program's key. Of our own
# files the path within the package is kept, and of others the name.
INSTALL_PATH = r"^(.*/(?=tpu_serve/)|.*/)"
COMPILER_LOGGER = "jax._src.compiler"  # where JAX reports the cache's hits and misses


def keep_programs() -> None:
    """In the user's cache folder, unless JAX has been given another or told to keep none."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    _default("jax_persistent_cache_min_compile_time_secs", 0, jaxs_own=1)
    _default("jax_hlo_source_file_canonicalization_regex", INSTALL_PATH, jaxs_own=None)
    _replace_unreadable_entries()
    if settings["jax_compilation_cache_dir"] is not None:
        return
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


@functools.cache
def _replace_unreadable_entries() -> None:
    """JAX compiles a program whose entry it cannot read, but never overwrites that entry.

    It names the entry only in the debug record of a miss, which comes between the read and the compile. An entry that
    exists then is unreadable, and deleting it lets JAX write a good one. A start with a sound cache reads nothing more.
    """
    compiler = logging.getLogger(COMPILER_LOGGER)
    own_level = compiler.level

    def on_record(record: logging.LogRecord) -> bool:
        if "CACHE MISS" in str(record.msg) and isinstance(record.args, tuple) and record.args:
            _drop_entry(str(record.args[-1]))
        return record.levelno >= (own_level or (compiler.parent or compiler).getEffectiveLevel())

    compiler.addFilter(on_record)  # it passes on only the records that would have been shown without us
    compiler.setLevel(logging.DEBUG)


def _drop_entry(key: str) -> None:
    if not (folder := jax.config.values["jax_compilation_cache_dir"]):
        return
    entry = Path(folder, f"{key}-cache")
    try:
        if entry.exists():
            entry.unlink(missing_ok=True)
            logger.warning("The cached program %s could not be read, so it was deleted and is compiled anew.", entry)
    except OSError as error:
        logger.warning("The cached program %s can be neither read nor replaced (%s).", entry, error.strerror)


def _drop_unfinished(folder: Path) -> None:
    """A bounded cache dates each entry once it is written. JAX never replaces an undated one, and adds no more."""
    for entry in folder.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)


def _default(name: str, value: object, jaxs_own: object) -> None:
    if name.upper() not in os.environ and jax.config.values[name] == jaxs_own:
        jax.config.update(name, value)
