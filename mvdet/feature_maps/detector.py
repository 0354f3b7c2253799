"""The trained model: features, votes, a pose for each maximum, and one detection for each object."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from mvdet.feature_maps.album import Album
from mvdet.feature_maps.compare.parts import Parts
from mvdet.feature_maps.hypotheses import Hypotheses, Voter
from mvdet.feature_maps.merge import places
from mvdet.feature_maps.objects import Objects
from mvdet.feature_maps.pose import fit_poses, heed_boxes, shape_boxes
from mvdet.feature_maps.settings import SearchSettings
from mvdet.feature_maps.verify import calibrate, separate, verify
from mvdet.feature_maps.voting import VotingDetector
from mvdet.features.base import Extractor
from mvdet.geometry.boxes import intersection, overlap
from mvdet.geometry.camera import box_corners, transform
from mvdet.geometry.lens import Lens
from mvdet.geometry.matches import PoseFit
from mvdet.geometry.viewpoint import pose_to_view
from mvdet.render.catalogue import ClassShapes

if TYPE_CHECKING:
    from mvdet.feature_maps.compare.refine import PartRefiner


class FeatureMapDetector(VotingDetector):
    method = "feature_maps"

    def __init__(
        self,
        classes: Sequence[str],
        shapes: ClassShapes,
        extractor: Extractor,
        voter: Voter,
        search: SearchSettings,
        parts: Parts | None = None,
    ) -> None:
        super().__init__(classes, extractor, voter, search)
        self.geometry, self.parts = nn.Module(), parts
        for name, values in vars(shapes).items():
            self.geometry.register_buffer(name, values)

    @property
    def shapes(self) -> ClassShapes:
        return ClassShapes(**dict(self.geometry.named_buffers()))

    def find(self, album: Album) -> tuple[Tensor, Objects]:
        found = self.looker.first_look(album)
        if not self.voter.positional:
            found, fit = separate(found, album, self.shapes, self.search)
            return found.photos, self._objects(found, fit, album)
        found, fit = verify(self.looker.second_look(album, found), album, self.shapes, self.search)
        posed = torch.zeros_like(found.labels, dtype=torch.bool)
        if refiner := self._refiner():
            found, fit, posed = refiner.search(album, found, fit)
        wanted = (found.scores > self.search.worth_posing) & ~posed
        worthy = wanted & (places(found.scores * wanted, found.photos) < self.search.pose_looks)
        if len(chosen := found[worthy]):
            closer, its_fit = self._pose(album, chosen.photos, chosen.boxes, chosen.labels)
            found = Hypotheses.join([replace(closer, scores=chosen.scores), found[~worthy]])
            fit = PoseFit.join([its_fit, fit[~worthy]])
        return found.photos, self._objects(found, fit, album)

    def explain(
        self, image: Tensor, camera: Tensor, boxes: Tensor, labels: Tensor, distortion: Tensor | None = None
    ) -> Objects:
        album = Album.of([image], [Lens(camera, distortion)])
        found, fit = self._pose(album, labels * 0, boxes, labels)
        if self.voter.positional:
            found = replace(found, scores=calibrate(found.scores * found.likeness))
        if refiner := self._refiner():
            found, fit, _ = refiner.refine(album, found, fit, refiner.parts.numbers[labels] >= 0)
        return self._objects(found, fit, album)

    def _refiner(self) -> "PartRefiner | None":
        if self.parts is None or self.search.comparisons == 0:
            return None
        from mvdet.feature_maps.compare.refine import PartRefiner  # the renderer is slow to import

        return PartRefiner(self.parts, self.shapes, self.extractor, self.search)

    def _pose(self, album: Album, photos: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Hypotheses, PoseFit]:
        found = self.looker.look_into(album, photos, boxes, labels, self.shapes.symmetric[labels])
        each = len(found) // len(boxes)
        found = replace(found, boxes=boxes.repeat_interleave(each, 0))
        fit = fit_poses(found, album.lenses[found.photos], self.shapes, self.search)
        best = fit.support.view(-1, each).argmax(1) + each * torch.arange(len(boxes), device=boxes.device)
        return found[best], heed_boxes(found[best], fit[best], album.lenses[photos], album.frames[photos], self.shapes)

    def _objects(self, found: Hypotheses, fit: PoseFit, album: Album) -> Objects:
        pose = fit.rotation, fit.translation
        lens = album.lenses[found.photos]
        corners = lens.project(transform(box_corners(self.shapes.sizes[found.labels]), *pose))
        projected = intersection(shape_boxes(found.labels, fit, lens, self.shapes), album.frames[found.photos])
        agreement = overlap(projected, found.boxes) * fit.support / found.weights.sum(1).clamp(min=1e-9)
        reported = self.shapes.reported_pose(found.labels, *pose)
        return Objects(found.labels, found.scores, found.boxes, pose_to_view(*pose), *reported, corners, agreement)
