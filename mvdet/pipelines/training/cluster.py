"""Training in several processes: started here, by torchrun or by SLURM."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.plugins.environments import SLURMEnvironment
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from torch import distributed, multiprocessing
from tqdm import tqdm

from mvdet.detectors.ranks import from_all_ranks, rank
from mvdet.errors import MvdetError
from mvdet.io.skipping import noting_skips, skip
from mvdet.messages import show_messages
from mvdet.pipelines.device import choose_device
from mvdet.pipelines.shards import Shard
from mvdet.pipelines.train_settings import TrainSettings

SLURM_FIRST_PORT = 15_000
SLURM_PORT_COUNT = 10_000
SLURM_PORTS_PER_JOB = 7
"""Concurrent steps of a job get different ports. It is coprime to `SLURM_PORT_COUNT`, so that all are used."""


def processes_to_start(settings: TrainSettings) -> int:
    """How many `trainer.devices` asks for, unless a launcher has started them."""
    devices = settings.trainer.get("devices", 1)
    if Shard.find(None, None).count > 1:
        return 1
    if settings.trainer.get("num_nodes", 1) != 1:
        raise MvdetError("trainer.num_nodes needs a launcher: start each node with torchrun, or use srun")
    if devices in (-1, "auto"):
        return torch.cuda.device_count() if choose_device(settings.device).type == "cuda" else 1
    return len(devices) if isinstance(devices, list) else devices if isinstance(devices, int) else 1


def start_processes(job: Callable[[TrainSettings], object], settings: TrainSettings, count: int) -> None:
    talkative = logging.getLogger("mvdet").isEnabledFor(logging.INFO)
    with multiprocessing.get_context("spawn").Manager() as manager:
        group = _Group(job, settings, count, find_free_network_port(), talkative, manager.list(), manager.list())
        other_children = set(multiprocessing.active_children())
        try:
            multiprocessing.spawn(group.run, nprocs=count)
        except multiprocessing.ProcessExitedException as error:
            if error.signal_name == "SIGTERM":  # The whole run ends as if this process had received it.
                signal.raise_signal(signal.SIGTERM)
            raise
        except multiprocessing.ProcessRaisedException:
            if not group.faults:
                raise
            raise MvdetError(group.faults[0]) from None
        finally:
            for worker in set(multiprocessing.active_children()) - other_children:
                worker.kill()
                worker.join()
        for line in dict.fromkeys(group.skipped):
            skip(line)


@dataclass(frozen=True)
class _Group:
    job: Callable[[TrainSettings], object]
    settings: TrainSettings
    count: int
    port: int
    talkative: bool
    faults: Any
    skipped: Any
    """These two lists are shared with the process that started the group."""

    def run(self, number: int) -> None:
        places = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": self.count, "MASTER_PORT": self.port}
        os.environ.update({key: str(value) for key, value in places.items()}, MASTER_ADDR="127.0.0.1")
        torch.set_num_threads(max(torch.get_num_threads() // self.count, 1))
        tqdm.set_lock(threading.RLock())  # The default is a semaphore, which a killed worker would leak.
        if self.talkative:
            show_messages()
        try:
            with noting_skips() as skipped:
                self.job(self.settings)
        except MvdetError as fault:
            self.faults.append(str(fault))
            raise
        self.skipped.extend(skipped)


@contextmanager
def joined(settings: TrainSettings) -> Iterator[torch.device]:
    """Joins the process group during the block, if a launcher started one, and yields this process's device."""
    shard, devices = Shard.find(None, None), settings.trainer.get("devices")
    device = shard.device(settings.device) if shard.count > 1 else choose_device(settings.device)
    if device.type == "cuda" and isinstance(devices, list):
        device = choose_device(f"cuda:{devices[shard.on_machine]}")
    if shard.count == 1:
        yield device
        return
    _set_default_rendezvous()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", rank=shard.index, world_size=shard.count
    )
    logger = logging.getLogger("mvdet")
    level = logger.level
    logger.setLevel(logging.ERROR if shard.index else level)
    try:
        yield device
    finally:
        logger.setLevel(level)
        distributed.destroy_process_group()


def _set_default_rendezvous() -> None:
    """Derive MASTER_ADDR and MASTER_PORT from SLURM's variables, unless they are set."""
    # SLURMEnvironment's constructor rejects `srun -n 2`, so only its static parser is used.
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
    offset = int(os.environ.get("SLURM_JOB_ID", 0)) * SLURM_PORTS_PER_JOB + int(os.environ.get("SLURM_STEP_ID", 0))
    os.environ.setdefault("MASTER_PORT", str(SLURM_FIRST_PORT + offset % SLURM_PORT_COUNT))


@contextmanager
def held_by_first_rank(opener: Callable[[], AbstractContextManager[Path]]) -> Iterator[Path]:
    """Only the first rank opens and publishes the folder. All get its path, or its fault."""
    with ExitStack() as stack:
        outcome: Path | MvdetError | None = None
        if rank() == 0:
            try:
                outcome = stack.enter_context(opener())
            except MvdetError as fault:
                outcome = fault
        folder = from_all_ranks(outcome)[0]
        if isinstance(folder, MvdetError):
            raise folder
        yield folder
        from_all_ranks(None)
