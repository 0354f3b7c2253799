"""numba compilation with a disk cache that is optional."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_cached(function: Callable[..., Any], /, **njit_options: Any) -> Callable[..., Any]:
    """`njit(cache=True, **njit_options)` of `function`, or the uncached kernel if no cache directory is writable."""
    try:
        return njit(cache=True, **njit_options)(function)
    except RuntimeError as error:
        # numba has no exception class for this case.
        if "no locator available" not in str(error):
            raise
        return njit(**njit_options)(function)
