"""The mistakes that a user can make and mend. Any other exception is a bug of ours."""


class TpuServeError(Exception):
    """The base of every error that this package raises on purpose."""


class ConfigError(TpuServeError, ValueError):
    """An engine setting is invalid, or does not suit the model or the devices."""


class CheckpointError(TpuServeError, ValueError):
    """A checkpoint cannot be found, is damaged, or holds something that cannot be run exactly."""


class HostError(TpuServeError):
    """Another host of the group has failed, is gone or never came."""


class RequestError(TpuServeError, ValueError):
    """A prompt or a sampling parameter is invalid. Other requests are unaffected."""


def first_line(error: BaseException) -> str:
    """Of another library's error, which may run to pages."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:400]
