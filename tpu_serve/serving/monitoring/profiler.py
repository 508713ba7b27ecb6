"""Records traces of this host and its devices, for XProf or Perfetto."""

import asyncio
import logging
import tempfile
from http import HTTPStatus
from pathlib import Path

from tpu_serve.errors import ConfigError, first_line
from tpu_serve.serving.call import CallError

logger = logging.getLogger(__name__)


class Profiler:
    """Switches JAX's profiler on and off. `folder` is None if the server may not record traces."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._is_tracing, self._lock = folder, False, asyncio.Lock()
        if folder is not None:
            try:
                Path(folder).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise ConfigError(f"--profile-dir cannot be written: {error}") from None

    async def switch(self, on: bool) -> None:
        if self._folder is None:
            raise CallError(HTTPStatus.NOT_FOUND, "this server records no traces; start it with --profile-dir")
        async with self._lock:
            if on == self._is_tracing:
                raise CallError(HTTPStatus.CONFLICT, f"{'a' if on else 'no'} trace is being recorded")
            try:
                await asyncio.to_thread(_start if on else _stop, self._folder)
            except Exception as error:  # JAX raises several kinds of exception.
                raise CallError(
                    HTTPStatus.INTERNAL_SERVER_ERROR, f"the profiler failed: {first_line(error)}"
                ) from error
            self._is_tracing = on


def _start(folder: str) -> None:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing Python would slow the host's part of each step several times over.
    jax.profiler.start_trace(folder, profiler_options=options)


def _stop(folder: str) -> None:
    import jax

    jax.profiler.stop_trace()
    logger.info("Wrote a trace to %s.", folder)
