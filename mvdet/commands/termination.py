"""Handling of SIGTERM, which schedulers and container runtimes send before they kill a process."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

EXIT_TERMINATED = 128 + signal.SIGTERM
CLEANUP_TIMEOUT_SECONDS = 10
"""After this the process exits regardless: a finalizer can swallow `Terminated`, and cleanup can block on a peer."""
MESSAGE = b"mvdet: terminated by SIGTERM; run the same command again to resume from the last saved progress\n"
STDERR_DESCRIPTOR = 2


class Terminated(BaseException):
    """The process received SIGTERM. Like `KeyboardInterrupt`, it is not caught by `except Exception`."""


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """On SIGTERM during the block, print how to resume and raise `Terminated`. Does nothing off the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watchdog = threading.Timer(CLEANUP_TIMEOUT_SECONDS, os._exit, [EXIT_TERMINATED])
    watchdog.daemon = True
    is_terminated = False

    def handle_signal(_signal_number: int, _frame: FrameType | None) -> None:
        nonlocal is_terminated
        if is_terminated:  # A launcher forwards the signal that its process group has already received.
            return
        is_terminated = True
        with suppress(OSError):
            os.write(STDERR_DESCRIPTOR, MESSAGE)  # sys.stderr is not reentrant
        watchdog.start()
        raise Terminated

    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield
    finally:
        watchdog.cancel()
        signal.signal(signal.SIGTERM, previous_handler)
        if is_terminated:  # Library code may have replaced the exception, as an extension module's import does.
            raise Terminated
