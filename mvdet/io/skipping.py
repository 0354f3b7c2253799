"""Inputs that a run passes over. Each is named in the log, and whoever started the run learns of it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)

_noted: ContextVar[list[str]] = ContextVar("skipped")


def skip(fault: object) -> str:
    """Reports a fault that names its file, and returns its line."""
    log.warning("Skipped %s", fault)
    _noted.get([]).append(str(fault))
    return str(fault)


@contextmanager
def noting_skips() -> Iterator[list[str]]:
    """Yields a list that gains a line for each input that this thread skips during the block."""
    token = _noted.set(lines := list[str]())
    try:
        yield lines
    finally:
        _noted.reset(token)
