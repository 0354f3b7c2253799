"""The manifest of an output directory, which distinguishes mvdet's files from those that a user added or edited."""

import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path

from mvdet.io.files import MANIFEST, read_json, reading, write_json

READ_BUFFER_BYTES = 2**18
FILES_PER_TASK = 512
MAX_CHECKSUM_THREADS = 4
"""More threads only contend for the GIL, because most files are small."""


class Manifest:
    """The manifest in `directory`. It is empty if there is none.

    It maps each relative file name to `"SIZE:CRC32"`. Versions up to 0.3.0 stored only the size, as an integer.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.entries: dict[str, str | int] = {}
        self.written_at_ns = 0
        if (path := directory / MANIFEST).is_file():
            with reading(path, "a list of files"):
                self.entries = dict(read_json(path).items())
                self.written_at_ns = path.stat().st_mtime_ns

    def select_unmodified(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that are regular files with the content that mvdet wrote.

        Args:
            names: Relative names from `scan_directory`. A name from the manifest could point outside the directory.
        """
        unmodified = []
        unverified = []
        for name in names:
            if (entry := self.entries.get(name)) is None:
                continue
            status = os.lstat(os.path.join(self.directory, name))
            if not stat.S_ISREG(status.st_mode):
                continue
            if isinstance(entry, str) and entry.startswith(f"{status.st_size}:"):
                unverified.append(name)
            # The manifest is written last, so without a checksum a later modification time is what reveals an edit.
            elif entry == status.st_size and status.st_mtime_ns <= self.written_at_ns:
                unmodified.append(name)
        checksums = _compute_checksums(self.directory, unverified)
        return unmodified + [name for name in unverified if checksums[name] == self.entries[name]]


def write_manifest(directory: Path, names: Iterable[str]) -> None:
    """Record the checksums of the files `names`, which are relative to `directory`."""
    write_json(directory / MANIFEST, _compute_checksums(directory, sorted(names)))


def scan_directory(directory: Path | str, prefix: str = "") -> Iterator[str]:
    """Yield the relative name of everything under `directory`. Subdirectories end in `/`; links are not followed."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield f"{prefix}{entry.name}/"
                yield from scan_directory(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def _compute_checksums(directory: Path, names: list[str]) -> dict[str, str]:
    def compute_batch(batch: tuple[str, ...]) -> list[str]:
        return [_compute_checksum(os.path.join(directory, name)) for name in batch]

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_CHECKSUM_THREADS)) as pool:
        checksums = chain.from_iterable(pool.map(compute_batch, batched(names, FILES_PER_TASK)))
        return dict(zip(names, checksums, strict=True))


def _compute_checksum(path: str) -> str:
    size = 0
    crc = 0
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(READ_BUFFER_BYTES):
            size += len(chunk)
            crc = zlib.crc32(chunk, crc)
    return f"{size}:{crc:08x}"
