"""Where the package's few log lines go."""

import logging


def show_notes() -> None:
    """To stderr, unless the program has set up logging of its own."""
    logger = logging.getLogger("tpu_serve")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
