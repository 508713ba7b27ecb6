"""One back end for each kind of device."""

from tpu_serve.backends.backend import choose_backend

__all__ = ["choose_backend"]
