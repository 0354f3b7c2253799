"""Scenes and virtual views as torch data sets, made as they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors

from mvdet.io.records import class_key
from mvdet.io.skipping import skip
from mvdet.io.writers.base import Sample
from mvdet.pipelines.synthesis.cad_scenes import CadScenes
from mvdet.pipelines.synthesis.targets import Target, sample_target
from mvdet.pipelines.synthesis.virtual_photos import VirtualPhotos
from mvdet.render.draws import Draws


class _Synthetic(Dataset[tuple[Tensor, Target]], ABC):
    """An item depends on its index, the seed and the epoch, and not on the worker that makes it."""

    def __init__(self, count: int, classes: Sequence[str], seed: int) -> None:
        self.count, self.classes, self.seed = count, tuple(classes), seed
        self._labels = {class_key(name): label for label, name in enumerate(classes, 1)}
        self._epoch = torch.zeros((), dtype=torch.long).share_memory_()  # so that persistent workers see it change

    def set_epoch(self, epoch: int) -> None:
        """Each epoch has its own random draws."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        """A float picture (3, H, W), and its target. Label k is `classes[k - 1]`."""
        sample = self.sample(index)
        return tv_tensors.Image(sample.picture / 255), sample_target(sample, self._labels)

    def sample(self, index: int) -> Sample:
        """The item with all that is known of it: parts, poses and camera too."""
        index = range(self.count)[index]
        return self._make(index, Draws(self.seed, index, int(self._epoch)))

    @abstractmethod
    def _make(self, index: int, draws: Draws) -> Sample: ...


class SceneDataset(_Synthetic):
    """`count` rendered scenes to an epoch. `classes` numbers the labels; left out, they are the catalogue's."""

    def __init__(self, scenes: CadScenes, count: int, classes: Sequence[str] | None = None, seed: int = 0) -> None:
        super().__init__(count, classes or scenes.classes, seed)
        self.scenes = scenes

    def _make(self, index: int, draws: Draws) -> Sample:
        return self.scenes(1, draws)[0]


class VirtualDataset(_Synthetic):
    """Every virtual view of every object. `classes` numbers the labels; left out, they are the set's."""

    def __init__(self, photos: VirtualPhotos, classes: Sequence[str] | None = None, seed: int = 0) -> None:
        self.photos = photos
        self._items = [(source, view) for source in photos.sources for view in range(len(source.views))]
        super().__init__(len(self._items), classes or photos.classes, seed)
        for fault in photos.skipped:
            skip(fault)

    def _make(self, index: int, draws: Draws) -> Sample:
        source, view = self._items[index]
        return next(self.photos(source.only(slice(view, view + 1)), draws))
