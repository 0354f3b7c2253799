"""An output folder that several processes fill, at once or one after another. The last to leave publishes it."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mvdet.errors import MvdetError
from mvdet.io.outputs import output_folder, work_folder


class _Unfinished(Exception):
    """Leaves `output_folder` without publishing."""


class SharedFolder:
    """One shard's hold on the staging folder of `output_folder`, whose arguments these are.

    Joining, leaving and publishing belong inside `gate`.
    """

    def __init__(
        self, out: Path | str, overwrite: bool, key: str, inputs: Iterable[Path | str], shard: int, shards: int
    ) -> None:
        self.out, self.overwrite, self.key, self.inputs = out, overwrite, key, inputs
        self.work = work_folder(Path(out).expanduser().resolve())
        self.team = f"shard-{key[:16]}-{shards}-"
        self.seat = FileLock(self.work / f"{self.team}{shard}", timeout=0)

    def join(self, notes: str) -> Path:
        """The staging folder, as earlier runs with this key left it, with a sub-folder `notes`."""
        if any(seat == Path(self.seat.lock_file).name or not seat.startswith(self.team) for seat in self._taken()):
            raise MvdetError(f"{self.out}: another run is writing here; wait for it or choose another out")
        with suppress(_Unfinished), output_folder(self.out, self.overwrite, self.key, self.inputs) as staging:
            (staging / notes).mkdir(exist_ok=True)
            raise _Unfinished
        self.seat.acquire()
        return staging

    def leave(self) -> bool:
        """Gives up the seat, and returns whether no other shard is at work."""
        self.seat.release()
        return not self._taken()

    def publishing(self) -> AbstractContextManager[Path]:
        """Yields the staging folder, and publishes it if the block succeeds."""
        return output_folder(self.out, self.overwrite, self.key)

    @contextmanager
    def gate(self) -> Iterator[None]:
        """No other shard joins or leaves during the block."""
        with FileLock(self.work / "gate"):
            try:
                yield
            finally:
                if [entry.name for entry in self.work.glob("*")] == ["gate"]:  # nothing was begun
                    shutil.rmtree(self.work, ignore_errors=True)

    def _taken(self) -> list[str]:
        """The seats of living processes: a lock ends with its process, however that ends."""
        taken = []
        for seat in self.work.glob("shard-*"):
            try:
                with FileLock(seat, timeout=0):
                    pass
            except Timeout:
                taken.append(seat.name)
        return taken
