"""Looking at photos: first whole, at a few scales, and then at each candidate in a zoomed crop."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.feature_maps.album import Album
from mvdet.feature_maps.hypotheses import Hypotheses, Mirrored, Voter
from mvdet.feature_maps.merge import discount_parts, places, suppress
from mvdet.feature_maps.settings import SearchSettings
from mvdet.feature_maps.zoom import close_windows, windows_round
from mvdet.features.base import Extractor
from mvdet.features.tiles import extract_tiled, tiling
from mvdet.geometry.boxes import box_size, intersection, overlap

PER_CROP = 3
"""A candidate can turn out to be several neighbours."""


@dataclass(frozen=True)
class Looker:
    """Hypotheses are in the pixels of the album's photos."""

    extractor: Extractor
    voter: Voter
    settings: SearchSettings

    def first_look(self, album: Album) -> Hypotheses:
        found, by_size = [], defaultdict(list)
        for level in self.settings.levels:
            for number, image in enumerate(album.images):
                sides = (side * level / max(image.shape[1:]) for side in image.shape[1:])
                by_size[tiling(sides, self.settings.tile, self.extractor.stride)].append(number)
        for (size, tiles), numbers in by_size.items():
            scaled = [interpolate(album.images[n][None], size, mode="bilinear", antialias=True) for n in numbers]
            seen = self.voter(extract_tiled(self.extractor, torch.cat(scaled), tiles), self.settings.hypotheses)
            photos = torch.tensor(numbers, device=album.frames.device)
            scale = album.frames[photos, 2:] / album.frames.new_tensor(size[::-1])
            found.append(seen.placed(photos, scale, scale * 0))
        return Hypotheses.join(found)

    def second_look(self, album: Album, candidates: Hypotheses) -> Hypotheses:
        """What zoomed crops show of the best candidates, and the other candidates with lowered scores."""
        settings = self.settings
        candidates = candidates[suppress(candidates.boxes, candidates.scores, candidates.photos, 0.55)]
        priority = discount_parts(candidates.boxes, candidates.scores, candidates.labels, candidates.photos)
        priority = priority * candidates.likeness
        place = places(priority, candidates.photos)
        worthy = (priority > settings.worth_a_look) & (place < settings.second_looks)
        chosen, rest = candidates[worthy], candidates[~worthy & (place < settings.hypotheses)]
        rest = replace(rest, scores=rest.scores * 0.25)
        if len(chosen) == 0:
            return rest
        windows = windows_round(chosen.boxes, settings.margin)
        crops = album.crop(chosen.photos, windows, settings.zoom).split(_crops_at_once(windows))
        seen = Hypotheses.join([self.voter(self.extractor(some), PER_CROP) for some in crops])
        source = torch.arange(len(seen), device=windows.device) // PER_CROP
        seen = replace(seen, photos=source)
        seen = seen.placed(chosen.photos, box_size(windows) / settings.zoom, windows[:, :2])
        windows, expected = windows[source], chosen[source]
        seen = replace(seen, boxes=intersection(seen.boxes, album.frames[seen.photos]))
        # A box that reaches its crop's edge is of something larger, of which the crop shows a part.
        gaps = torch.cat([seen.boxes[:, :2] - windows[:, :2], windows[:, 2:] - seen.boxes[:, 2:]], 1)
        whole = (0.3 + gaps.amin(1) / box_size(windows)[:, 0] / 0.05).clamp(0.3, 1)
        central = (overlap(seen.boxes, expected.boxes) / 0.6).clamp(max=1)
        # The first look saw the surroundings, so it keeps a say.
        before = expected.scores * torch.where(seen.labels == expected.labels, 1, 0.3)
        seen = replace(seen, scores=(seen.scores * whole * central) ** 0.7 * before**0.3 * seen.likeness)
        return Hypotheses.join([seen, rest])

    def look_into(self, album: Album, photos: Tensor, boxes: Tensor, labels: Tensor, symmetric: Tensor) -> Hypotheses:
        """Equally many hypotheses for each object that is known to fill `boxes` (N, 4); the others are (N,)."""
        batches = zip(*(x.split(_crops_at_once(boxes)) for x in (photos, boxes, labels, symmetric)), strict=True)
        return Hypotheses.join([self._look_into(album, *batch) for batch in batches])

    def _look_into(self, album: Album, photos: Tensor, boxes: Tensor, labels: Tensor, symmetric: Tensor) -> Hypotheses:
        side = self.settings.zoom
        windows, local = close_windows(boxes, side)
        crops, scale = album.crop(photos, windows, side), box_size(windows) / side
        # A box lies in the middle of its window, so it is its own mirror image.
        twice = self.voter.positional and bool(symmetric.any())
        mirrored = Mirrored(self.extractor(crops.flip(-1)), local, symmetric) if twice else None
        return self.voter.explain(self.extractor(crops), local, labels, mirrored).placed(photos, scale, windows[:, :2])


def _crops_at_once(like: Tensor) -> int:
    return 16 if like.is_cpu else 512
