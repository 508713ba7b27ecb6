"""The errors that a user can cause and fix. Any other exception is a bug in tpu-serve."""


class TpuServeError(Exception):
    """The base of every error that this package raises on purpose."""


class ConfigError(TpuServeError, ValueError):
    """An engine setting is invalid, or does not suit the model or the devices."""


class CheckpointError(TpuServeError, ValueError):
    """A checkpoint cannot be found, is damaged, or holds something that cannot be run exactly."""


class HostError(TpuServeError):
    """Another host of the group has failed, has disconnected or never joined."""


class RequestError(TpuServeError, ValueError):
    """A prompt or a sampling parameter is invalid. Other requests are unaffected."""


def first_line(error: BaseException) -> str:
    """Returns the type and first line of another library's error, whose full text may be very long."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:400]
