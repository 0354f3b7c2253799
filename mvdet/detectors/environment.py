"""Overrides of Lightning's cluster detection and signal handling, which mvdet does itself."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.utilities import rank_zero_only

from mvdet.detectors import ranks


class ProcessGroupEnvironment(ClusterEnvironment):
    """Describes the initialised process group, or a single process, regardless of SLURM's and MPI's variables.

    Each process gives its `Trainer` only its own device, so the local rank is always 0.
    """

    def __init__(self) -> None:
        # On import, Lightning set this from SLURM_PROCID.
        rank_zero_only.rank = ranks.rank()  # type: ignore[attr-defined]

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ["MASTER_ADDR"]

    @property
    def main_port(self) -> int:
        return int(os.environ["MASTER_PORT"])

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return ranks.world_size()

    def global_rank(self) -> int:
        return ranks.rank()

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return ranks.rank()

    def set_world_size(self, size: int) -> None:
        """Ignore `size`: the process group determines it."""

    def set_global_rank(self, rank: int) -> None:
        """Ignore `rank`: the process group determines it."""


class RestoreSigtermHandler(Callback):
    """Reinstalls the SIGTERM handler that was set at construction. Lightning's own handler exits with status 0."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)


@contextmanager
def propagate_keyboard_interrupt() -> Iterator[None]:
    """Re-raise a `KeyboardInterrupt` that `Trainer.fit` has converted to `sys.exit(1)`."""
    try:
        yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
