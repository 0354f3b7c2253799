"""Which share of a run this process makes."""

import os
from dataclasses import dataclass

import torch

from mvdet.errors import MvdetError
from mvdet.pipelines.device import choose_device

# Not SLURM_NTASKS: a batch script has that too, when it starts a single process without srun.
_LAUNCHERS = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1
    on_machine: int = 0
    """Its number among the processes of its machine."""

    @classmethod
    def find(cls, shard: int | None, shards: int | None) -> "Shard":
        """From the keys `shard` and `shards`, else from the variables that torchrun or srun sets."""
        if shard is None and shards is None:
            for names in _LAUNCHERS:
                index, count, on_machine = (os.environ.get(name, "") for name in names)
                if index.isdecimal() and count.isdecimal():
                    return cls(int(index), int(count), int(on_machine or 0))
            return cls()
        if shards == 1 and shard is None:
            return cls()
        if shard is None or shards is None:
            raise MvdetError("shard and shards go together: give both, as in shard=0 shards=4")
        return cls(shard, shards)

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise MvdetError(f"shard={self.index} is not one of shards={self.count}: shards count from 0")

    def share(self, pieces: int) -> range:
        return range(self.index, pieces, self.count)

    def device(self, name: str) -> torch.device:
        """A launcher's processes spread over their machine's GPUs."""
        device = choose_device(name)
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", self.on_machine % torch.cuda.device_count())
        return device
