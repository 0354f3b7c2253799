"""The finished pieces of a run, kept on disk so that memory stays flat, a killed run resumes and shards add up."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mvdet.io.files import atomic_file

FOLDER = ".ledger"
Entry = dict[str, Any]


class Ledger:
    """One file for each numbered piece. Add it only once the piece's other files are written."""

    def __init__(self, staging: Path) -> None:
        self.staging, self.folder = staging, staging / FOLDER

    def add(self, number: int, entry: Entry) -> None:
        with atomic_file(self._path(number)) as partial:
            partial.write_text(json.dumps(entry), encoding="utf-8")

    def __contains__(self, number: int) -> bool:
        return self._path(number).is_file()

    def is_empty(self) -> bool:
        return not any(self.folder.glob("*.json"))

    def entries(self, numbers: Iterable[int]) -> Iterator[Entry]:
        return (json.loads(self._path(number).read_bytes()) for number in numbers)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.json"
