"""What a command shows as it runs."""

import logging


def show_messages() -> None:
    """mvdet's own messages, and only the errors of the libraries, some of which set their own level."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.name.startswith("mvdet") or record.levelno >= logging.ERROR)
    logging.basicConfig(format="%(message)s", level=logging.INFO, handlers=[handler])
    for library in ("pytorch_lightning", "lightning_fabric"):  # imported first, they print by themselves
        logging.getLogger(library).setLevel(logging.ERROR)
