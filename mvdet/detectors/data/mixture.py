"""The data module: real photos, virtual views and rendered scenes in given shares."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning import LightningDataModule

from mvdet.detectors.data.batch import Batch
from mvdet.detectors.data.framing import frame_shots
from mvdet.detectors.data.scenes import SceneShots
from mvdet.detectors.data.shots import Shot, Shots
from mvdet.detectors.ranks import rank, world_size
from mvdet.errors import MvdetError
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings

BACKGROUNDS = "backgrounds"
NEGATIVES = 0.25
"""The share of the crops of photos that are not framed round an object."""


@dataclass(frozen=True)
class Loader:
    """What Lightning needs of a loader. Items are made in this process, and so can be made on the device."""

    item: Callable[[int], Any]
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.count))


class Mixture(LightningDataModule):
    """`sources` are named `real`, `virtual`, `unlabelled`, `cad` and `backgrounds`; `shares` weighs all but the last.

    Every batch follows from the seed, the rank and its own number, so a resumed run sees what an unbroken one would.
    """

    def __init__(
        self,
        classes: Sequence[str],
        sources: Mapping[str, Shots],
        shares: Mapping[str, float] | None = None,
        validation: Shots = (),
        mirror: bool = True,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__()
        weights = {name: (shares or {}).get(name, 1.0) for name, shots in sources.items() if len(shots)}
        self.sources = {name: sources[name] for name, weight in weights.items() if weight > 0}
        weights = {name: weights[name] for name in self.sources if name != BACKGROUNDS}
        if not weights:
            raise MvdetError("there is nothing to train on: give labelled photos or meshes, and a mix.* above 0")
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self.classes, self.validation, self.mirror, self.seed = tuple(classes), validation, mirror, seed
        self.device = torch.device(device)
        self.loader: Iterable[Any] = self.steps(lambda step: self.batch(step, 8, SceneSettings()), 1000)
        """What `train_dataloader` gives. A method puts its own here."""

    def draws(self, *key: int) -> Draws:
        """A stream of this rank's own."""
        return Draws(self.seed, rank(), *key)

    def source_of(self, number: int) -> str:
        """Any run of batches keeps close to the shares, as multiples of the golden ratio fill 0..1 evenly."""
        place = (number * 0.6180339887498949) % 1
        ends = torch.tensor(list(self.shares.values())).cumsum(0)[:-1]
        return list(self.shares)[int((ends <= place).sum())]

    def batch(self, number: int, count: int, settings: SceneSettings, stream: int = 0) -> Batch:
        """The batch of this number in a stream: `count` pictures of one source, made on the device."""
        return self.make(self.source_of(number), count, settings, self.draws(stream, number))

    def make(self, source: str, count: int, settings: SceneSettings, draws: Draws) -> Batch:
        shots = self.sources[source]
        if isinstance(shots, SceneShots):
            return Batch.of(shots.maker(count, settings, draws))
        picks = [self._pick(shots, draws) for _ in range(count)]
        selected, leads = zip(*picks, strict=True)
        return frame_shots(selected, leads, settings, draws, self.device, mirror_probability=0.5 * self.mirror)

    def _pick(self, shots: Shots, draws: Draws) -> tuple[Shot, int | None]:
        negative = bool(draws.chance(NEGATIVES))
        if negative and BACKGROUNDS in self.sources and draws.chance(0.75):
            shots = self.sources[BACKGROUNDS]
        shot = shots[int(draws.integers(len(shots)))]
        examples = (~shot.ignored).nonzero()[:, 0]
        lead = None if negative or not len(examples) else int(examples[draws.integers(len(examples))])
        return shot, lead

    def steps(self, item: Callable[[int], Any], each: int) -> Loader:
        """`each` items in an epoch, numbered on from one epoch to the next."""
        return Loader(lambda index: item(each * (self.trainer.current_epoch if self.trainer else 0) + index), each)

    def every_shot(self) -> Loader:
        """This rank's share of all the sources, as (name, shot). Ranks get equally many, so a few may repeat."""
        places = [(name, index) for name, shots in self.sources.items() for index in range(len(shots))]
        return _shared_out(lambda n: (places[n][0], self.sources[places[n][0]][places[n][1]]), len(places))

    def train_dataloader(self) -> Iterable[Any]:
        return self.loader

    def val_dataloader(self) -> Loader:
        """(index, shot)"""
        return _shared_out(lambda index: (index, self.validation[index]), len(self.validation))


def _shared_out(item: Callable[[int], Any], count: int) -> Loader:
    return Loader(lambda index: item((index * world_size() + rank()) % count), -(-count // world_size()))
