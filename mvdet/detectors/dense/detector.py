"""Votes and a second look, with no meshes: class, box and viewpoint."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mvdet.feature_maps.album import Album
from mvdet.feature_maps.hypotheses import Hypotheses
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.objects import Objects
from mvdet.feature_maps.settings import SearchSettings
from mvdet.feature_maps.verify import calibrate, distinct, rank_objects
from mvdet.feature_maps.voting import VotingDetector
from mvdet.features.base import Extractor
from mvdet.features.build import FeatureSettings, build_extractor
from mvdet.geometry.lens import Lens
from mvdet.io.model_folder import SavedModel

UNVERIFIED = 0.85
"""Scores are calibrated on evidence that a pose fit has lowered, and none is fitted here."""


class DenseDetector(VotingDetector):
    method = "dense"
    taught: Tensor
    """(C, 3) the angles of each class that training had labels for"""
    symmetric: Tensor
    """(C,)"""

    def __init__(
        self, classes: Sequence[str], extractor: Extractor, voter: LearnedVoter, search: SearchSettings
    ) -> None:
        super().__init__(classes, extractor, voter, search)
        self.register_buffer("taught", torch.zeros(len(classes), 3, dtype=torch.bool))
        self.register_buffer("symmetric", torch.zeros(len(classes), dtype=torch.bool))

    def find(self, album: Album) -> tuple[Tensor, Objects]:
        found = distinct(self.looker.second_look(album, self.looker.first_look(album)), album)
        kept, scores = rank_objects(replace(found, scores=UNVERIFIED * found.scores))
        return found.photos[kept], self._objects(found[kept], scores, found.boxes[kept])

    def explain(
        self, image: Tensor, camera: Tensor, boxes: Tensor, labels: Tensor, distortion: Tensor | None = None
    ) -> Objects:
        album = Album.of([image], [Lens(camera, distortion)])
        found = self.looker.look_into(album, labels * 0, boxes, labels, self.symmetric[labels])
        return self._objects(found, calibrate(found.scores * found.likeness), boxes)

    def _objects(self, found: Hypotheses, scores: Tensor, boxes: Tensor) -> Objects:
        return Objects(found.labels, scores, boxes, found.views.where(self.taught[found.labels], torch.nan))

    @classmethod
    def restore(cls, saved: SavedModel, extractor: Extractor | None = None) -> "DenseDetector":
        description = saved.description
        extractor = extractor or build_extractor(FeatureSettings(**description["features"]))
        voter = LearnedVoter(extractor.dimensions, len(description["classes"]), **description["learned"])
        detector = cls(description["classes"], extractor, voter, SearchSettings(**description["search"]))
        detector.load_state_dict(saved.tensors)
        return detector.eval()
