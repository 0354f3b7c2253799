"""What every reader and writer shares: one-line errors, size limits, folder walks and atomic writes."""

import errno
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4
from xml.etree import ElementTree

from mvdet.errors import MvdetError

MANIFEST = ".mvdet-manifest.json"
"""The name and checksum of each file that mvdet wrote into a folder."""
PARTIAL = ".mvdet-partial"
"""In the name of whatever is still being written."""
MAX_JSON_BYTES = 1024 * 2**20
MAX_TEXT_BYTES = 32 * 2**20


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Turns whatever a parser raises on a bad file into one line that names the file."""
    try:
        yield
    except (MvdetError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise MvdetError(f"{path}: no such file; check the path") from error
    except Exception as error:  # third-party parsers raise every kind there is
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise MvdetError(f"{path}: not readable as {kind} ({cause[:200]}); mend it or export it again") from error


def check_size(path: Path, limit: int) -> None:
    """Also refuses a link to a device, which has no size and no end."""
    if path.is_char_device() or path.is_block_device():
        raise MvdetError(f"{path}: is a device, not a file; check the path")
    if (size := path.stat().st_size) > limit:
        raise MvdetError(f"{path}: {size / 2**20:,.0f} MiB is past the limit of {limit // 2**20:,} MiB; split the file")


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> Any:
    with reading(path, "JSON"):
        check_size(path, limit)
        return json.loads(path.read_bytes())


def read_xml(path: Path) -> ElementTree.Element:
    with reading(path, "XML"):
        check_size(path, MAX_TEXT_BYTES)
        return ElementTree.fromstring(path.read_bytes().lstrip())


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, stripped."""
    with reading(path, "UTF-8 text"):
        check_size(path, MAX_TEXT_BYTES)
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def numbers(values: Iterable[Any], count: int | None = None) -> tuple[float, ...]:
    """Finite floats. For use inside `reading`, which names the file."""
    result = tuple(float(value) for value in values)
    if not all(map(math.isfinite, result)) or count not in (None, len(result)):
        raise ValueError(f"expected {count or 'only'} finite numbers, found {list(result[:12])}")
    return result


def optional_number(value: Any) -> float | None:
    return None if value in (None, "") else numbers([value])[0]


def label_name(value: Any) -> str:
    if value is None or not str(value).strip():
        raise ValueError("a class has no name")
    return str(value)


def id_key(value: Any) -> str:
    """What 1, 1.0 and "1" have in common."""
    return str(value).removesuffix(".0")


def is_detection_output(directory: Path | str) -> bool:
    """Return whether `mvdet detect` wrote its results into `directory`."""
    return all(os.path.exists(os.path.join(directory, name)) for name in (MANIFEST, "detections.json"))


def list_files(folder: Path) -> list[Path]:
    """Every file under `folder`, sorted. Links are followed.

    Left out are hidden files, what archivers leave behind, and sub-folders that hold earlier detection results.
    """
    found: list[Path] = []
    visited: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_result = visited and is_detection_output(parent)
        if (real := os.path.realpath(parent)) in visited or is_result:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "@eaDir")))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


@contextmanager
def atomic_file(path: Path | str) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which takes the place of `path` if the block succeeds."""
    path = Path(path)
    partial = path.with_name(f".{uuid4().hex}{PARTIAL}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path | str, error: OSError) -> MvdetError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "free some space and run again to resume" if full else "check the path, its rights and its disk"
    return MvdetError(f"{path}: cannot be written ({error.strerror or error}); {remedy}")


def write_json(path: Path | str, content: Any) -> None:
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
