"""Default logging setup for the package."""

import logging


def configure_logging() -> None:
    """Sends the package's log to stderr at level INFO, unless the application has configured logging itself."""
    logger = logging.getLogger("tpu_serve")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
