"""`torch.compile` for the CUDA workloads that repay it."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from mvdet.utils.device import supports_triton

log = logging.getLogger(__name__)

LARGE_CALL_ELEMENT_COUNT = 1 << 22
LARGE_CALL_COMPILE_THRESHOLD = 2
SMALL_CALL_COMPILE_THRESHOLD = 500
"""A function is compiled at this call with one signature. Compilation takes as long as hundreds of small calls."""
MAX_SIGNATURE_COUNT = 64
"""Of each function. Further signatures run eagerly."""

type Backend = str | Callable[..., Any]


@dataclass
class _Policy:
    enabled: bool | None = None
    backend: Backend = "inductor"


_policy = _Policy()


@contextmanager
def set_compilation(enabled: bool | None, backend: Backend = "inductor") -> Iterator[None]:
    """Override, in all threads, when the functions under `compile_on_cuda` are compiled.

    Args:
        enabled: True compiles at the first call, False never compiles, and None counts calls.
        backend: The `torch.compile` backend. Any other than Inductor generates no code, so it applies on every device.
    """
    previous = _policy.enabled, _policy.backend
    _policy.enabled = enabled
    _policy.backend = backend
    try:
        yield
    finally:
        _policy.enabled, _policy.backend = previous


def compile_on_cuda[**P, R](count_elements: Callable[..., int]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate tensor code with static shapes, so that it is compiled once a signature recurs.

    Arguments may be tensors, hashable values, and tuples, lists and dataclasses of them. A 1-D tensor is a lookup
    table: its length is not part of the signature, so one compilation serves every data set.

    Args:
        count_elements: Takes the function's arguments, and returns the number of pixels or samples that it computes.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        call_counts = Counter[Hashable]()
        compiled_signatures = set[Hashable]()
        has_failed = False

        @wraps(function)
        def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
            nonlocal has_failed
            if torch.compiler.is_compiling() or _policy.enabled is False or has_failed:
                return function(*args, **kwargs)
            leaves = list(_flatten((args, tuple(kwargs.items()))))
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            if _policy.backend == "inductor" and not supports_triton(tensors[0].device):
                return function(*args, **kwargs)
            signature = (torch.is_grad_enabled(), *map(_describe_leaf, leaves))
            if signature not in compiled_signatures:
                call_counts[signature] += 1
                element_count = count_elements(*args, **kwargs)
                is_large = element_count >= LARGE_CALL_ELEMENT_COUNT
                threshold = LARGE_CALL_COMPILE_THRESHOLD if is_large else SMALL_CALL_COMPILE_THRESHOLD
                is_due = _policy.enabled or call_counts[signature] >= threshold
                if not (is_due and element_count and len(compiled_signatures) < MAX_SIGNATURE_COUNT):
                    return function(*args, **kwargs)
                compiled_signatures.add(signature)
            for table in (tensor for tensor in tensors if tensor.ndim == 1):
                torch._dynamo.maybe_mark_dynamic(table, 0)
            try:
                with torch._dynamo.config.patch(recompile_limit=4 * MAX_SIGNATURE_COUNT):
                    return _compile(function, _policy.backend)(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                if _policy.backend != "inductor":
                    raise
                log.warning("Cannot compile %s, so it runs eagerly, which is slower: %s", function.__name__, error)
                has_failed = True
            return function(*args, **kwargs)

        return dispatch

    return decorate


@cache
def _compile(function: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    if backend == "inductor":
        from mvdet.utils.inductor import compile_shader_graph  # Inductor takes seconds to import.

        backend = compile_shader_graph
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _flatten(item)
    elif is_dataclass(value):
        yield from _flatten(tuple(vars(value).values()))
    else:
        yield value


def _describe_leaf(leaf: Any) -> Hashable:
    if not isinstance(leaf, Tensor):
        return leaf
    return None if leaf.ndim == 1 else leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
