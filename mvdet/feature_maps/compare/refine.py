"""Exact parts' poses: the atlas proposes several, and rendering them decides."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.feature_maps.album import Album
from mvdet.feature_maps.compare.atlas import MARGIN, SIDE
from mvdet.feature_maps.compare.comparer import OFF_THE_GROUND, Guesses, compare
from mvdet.feature_maps.compare.ground import common_ground, leaning
from mvdet.feature_maps.compare.parts import Parts
from mvdet.feature_maps.hypotheses import Hypotheses
from mvdet.feature_maps.merge import kinds, places, suppress
from mvdet.feature_maps.pose import fit_poses, shape_boxes
from mvdet.feature_maps.settings import SearchSettings
from mvdet.feature_maps.zoom import windows_round
from mvdet.features.base import Extractor
from mvdet.geometry.boxes import box_size, contains, intersection, overlap
from mvdet.geometry.matches import PoseFit
from mvdet.geometry.viewpoint import rotation_angle, view_to_pose
from mvdet.render.catalogue import ClassShapes

VIEWS, STARTS = 20, 4
"""How many of the atlas's views are fitted, and how many of those fits are rendered beside the voted pose."""
CHANCE_MATCH, SURE_MATCH = 0.35, 0.5
"""What a rendering reaches on clutter, and what it seldom reaches in a wrong pose."""
FAVOUR = 0.4
"""The match that the atlas's full support is worth."""
WORTH_COMPARING = 1e-8
LEADERS = 4
"""How many of a photo's best candidates are posed first, to find its ground."""


@dataclass(frozen=True)
class PartRefiner:
    parts: Parts
    shapes: ClassShapes
    extractor: Extractor
    settings: SearchSettings

    def search(self, album: Album, found: Hypotheses, fit: PoseFit) -> tuple[Hypotheses, PoseFit, Tensor]:
        """With the likeliest parts of each photo refined, and which objects (H,) have their last pose."""
        # Each part's best candidate comes before another's second.
        priority = found.scores**0.3 * 0.5 ** places(found.scores, kinds(found.photos, found.labels))
        eligible = (self.parts.numbers[found.labels] >= 0) & (found.scores > WORTH_COMPARING)
        chosen = eligible & (places(priority * eligible, found.photos) < self.settings.comparisons)
        found, fit, posed = self.refine(album, found, fit, chosen)
        projected = shape_boxes(found.labels, fit, album.lenses[found.photos], self.shapes)
        projected = intersection(projected, album.frames[found.photos])
        in_full_view = posed & (overlap(projected, found.boxes) > 0.75)
        found = replace(found, boxes=projected.where(in_full_view[:, None], found.boxes))
        kept = suppress(found.boxes, found.scores, kinds(found.photos, found.labels), 0.6)
        return found[kept], fit[kept], posed[kept]

    def refine(
        self, album: Album, found: Hypotheses, fit: PoseFit, chosen: Tensor
    ) -> tuple[Hypotheses, PoseFit, Tensor]:
        """The `chosen` (H,) get new scores, and new poses where the third result (H,) says so."""
        rotation, translation, match = fit.rotation.clone(), fit.translation.clone(), torch.zeros_like(found.scores)

        def pose(wanted: Tensor, ground: Tensor) -> None:
            index = wanted.nonzero()[:, 0]
            for some in index.split(8 if index.is_cpu else 256) if len(index) else ():
                starts = self._starts(album, found[some], fit[some], ground[some])
                best, match[some] = compare(self.parts.bank, album, starts, len(some))
                rotation[some], translation[some] = best.rotation, best.translation

        leading = chosen & (places(found.scores * chosen, found.photos) < LEADERS)
        pose(leading, torch.zeros_like(translation))
        ground = common_ground(rotation, translation, match > CHANCE_MATCH, found.photos)
        pose(chosen & (~leading | (leaning(rotation, ground) > 0.5)), ground)

        sure = match > SURE_MATCH
        # An upright mesh may stand for a whole class, which it matches loosely. The votes then know better.
        posed = chosen & (sure | ~self.parts.upright)
        evidence = 15 * (match - CHANCE_MATCH - OFF_THE_GROUND * leaning(rotation, ground))
        # The votes' odds are steep, and would outweigh a good match of a half-hidden part.
        voted = found.scores.logit(1e-3) * torch.where(self.parts.upright, 1, 0.5)
        scores = (voted + evidence.clamp(min=-2)).sigmoid().where(chosen, found.scores)
        rotation = rotation.where(posed[:, None, None], fit.rotation)
        translation = translation.where(posed[:, None], fit.translation)
        support = fit.support.maximum(found.weights.sum(1) * sure)
        return replace(found, scores=scores), PoseFit(rotation, translation, fit.inliers, support), posed

    def _starts(self, album: Album, found: Hypotheses, voted: PoseFit, ground: Tensor) -> Guesses:
        """Equally many for each object, object by object."""
        likely = leaning(view_to_pose(self.parts.atlas.views, voted.translation[:, None]), ground[:, None]) < 0.5
        fits, objects = self._atlas_fits(album, found, likely), torch.arange(len(found), device=found.labels.device)
        rotation, translation, support = (
            values.unflatten(0, (len(found), -1)) for values in (fits.rotation, fits.translation, fits.support)
        )
        merit = support * (1 - 0.3 * leaning(rotation, ground[:, None]))
        # Views near each other give one pose, which needs trying once.
        repeats = (rotation_angle(rotation[:, :, None], rotation[:, None]) < 12) & (
            support[:, None] > support[..., None]
        )
        best = objects[:, None], (merit * (1 - 0.5 * repeats.any(-1))).topk(min(STARTS, support.shape[1])).indices
        rotation = torch.cat([rotation[best], voted.rotation[:, None]], 1)
        translation = torch.cat([translation[best], voted.translation[:, None]], 1)
        favour = FAVOUR * pad(support[best] / support.amax(1, keepdim=True).clamp(min=1e-9), (0, 1), value=0.5)
        source = objects.repeat_interleave(rotation.shape[1])
        found = found[source]
        return Guesses(
            found.photos,
            self.parts.numbers[found.labels],
            self.shapes.hulls[torch.searchsorted(self.shapes.labels, found.labels)],
            rotation.flatten(0, 1),
            translation.flatten(0, 1),
            favour.flatten(),
            torch.cat([found.pixels, found.weights[..., None]], -1),
            ground[source],
        )

    def _atlas_fits(self, album: Album, found: Hypotheses, likely: Tensor) -> PoseFit:
        windows = windows_round(found.boxes, MARGIN)
        features, scale = self.extractor.local(album.crop(found.photos, windows, SIDE)), box_size(windows) / SIDE
        pixels, patch = features.positions * scale[:, None] + windows[:, None, :2], features.scales * scale[:, :1]
        # The patches that voted for the object tell it from what hides it.
        nearness = (-1.5 * (torch.cdist(pixels, found.pixels) / patch[..., None]).square()).exp()
        weights = (nearness * found.weights[:, None]).amax(-1) + 0.05 * contains(found.boxes, pixels)
        seen = self.parts.atlas.look_up(self.parts.numbers[found.labels], features, weights, likely, VIEWS)
        source = torch.arange(len(found), device=pixels.device).repeat_interleave(seen.views.shape[1])
        matched = replace(
            found[source],
            views=seen.views.flatten(0, 1),
            pixels=(seen.pixels * scale[:, None] + windows[:, None, :2])[source],
            points=seen.points.flatten(0, 1),
            weights=seen.weights.flatten(0, 1),
            tolerances=0.9 * patch[source, : seen.pixels.shape[1]],
        )
        loose = replace(self.settings, trust=0.05, samples=64, max_turn=35.0, refinements=6)
        return fit_poses(matched, album.lenses[matched.photos], self.shapes, loose)
