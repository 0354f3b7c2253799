"""A setting of the C library's allocator, for commands that make and drop large tensors all the time."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """glibc hands each large freed block back to the system, and the next one then faults in page by page.

    This has it reuse them. It lasts as long as the process, so only commands call it, never the library.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_TRIM_THRESHOLD, 512 << 20), (_MMAP_THRESHOLD, 32 << 20), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
