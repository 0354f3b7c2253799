"""A digest of what a run depends on, so that it never resumes over changed meshes, photos or settings."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor


def fingerprint(*values: Any) -> str:
    """Of tensors' contents, files' sizes and times, and plain values, in any nest of dataclasses and containers."""
    digest = hashlib.sha256()
    for leaf in _leaves(values):
        digest.update(leaf)
    return digest.hexdigest()


def plugin_sources(plugins: Iterable[str]) -> list[bytes]:
    """The code of plugins that have been imported: a file's, a module's, or all of a package's."""
    files = []
    for plugin in plugins:
        module = sys.modules.get(plugin)
        folders = getattr(module, "__path__", ())
        files += [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
        files.append(Path(getattr(module, "__file__", None) or plugin).expanduser())
    return [file.read_bytes() for file in files if file.is_file()]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from _leaves(value.detach().cpu().numpy())
    elif isinstance(value, np.ndarray):
        yield ascii(value.shape).encode()
        yield np.ascontiguousarray(value)
    elif isinstance(value, Path):
        yield from _leaves((str(value), value.is_file() and (value.stat().st_size, value.stat().st_mtime_ns)))
    elif isinstance(value, partial):  # a lazy mask
        yield from _leaves((value.func, value.args, value.keywords))
    elif callable(value):
        yield value.__qualname__.encode()
    elif is_dataclass(value):
        yield from _leaves(vars(value))
    elif isinstance(value, dict | list | tuple):
        yield f"[{len(value)}".encode()
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield f"{value!a},".encode()
