"""What the detectors that vote on features share."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from mvdet.feature_maps.album import Album
from mvdet.feature_maps.hypotheses import Voter
from mvdet.feature_maps.looks import Looker
from mvdet.feature_maps.objects import Detector, Objects
from mvdet.feature_maps.settings import SearchSettings
from mvdet.features.base import Extractor
from mvdet.features.build import settings_of
from mvdet.geometry.lens import Lens


class VotingDetector(Detector):
    search: SearchSettings

    def __init__(self, classes: Sequence[str], extractor: Extractor, voter: Voter, search: SearchSettings) -> None:
        super().__init__()
        self.classes, self.extractor, self.voter, self.search = tuple(classes), extractor, voter, search

    @property
    def looker(self) -> Looker:
        return Looker(self.extractor, self.voter, self.search)

    def find(self, album: Album) -> tuple[Tensor, Objects]:
        """The objects of all the photos in any order, and which photo (N,) each is in."""
        raise NotImplementedError

    def forward(self, image: Tensor, camera: Tensor, distortion: Tensor | None = None) -> Objects:
        return self.batch([image], [Lens(camera, distortion)])[0]

    def batch(self, images: Sequence[Tensor], lenses: Sequence[Lens]) -> list[Objects]:
        if not images:
            return []
        album = Album.of(images, lenses)
        photos, objects = self.find(album)
        order = objects.scores.argsort(descending=True, stable=True)
        return [objects[order[own]] for own in album.shares(photos[order])]

    def describe(self) -> dict[str, Any]:
        parts = {"features": asdict(settings_of(self.extractor)), "search": asdict(self.search)}
        return {"classes": self.classes, **parts, **self.voter.describe()}
