"""Exact parts' 3D feature maps: patch descriptors with their points on the shape, from views all round it.

The vote network is vague about how a plain shape is turned. Matching patch by patch with the part's own views is not.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from mvdet.features.base import Features
from mvdet.precision import fast_dtype

SIDE = 168
MARGIN = 1.15
PATCHES = 64
"""Of each view, and of each object in a photo."""
PLACE_WEIGHT = 1.5
"""How much likeness two patches lose by lying a whole crop apart."""
STEPS = 127
"""Keys and points lie in -1..1, and are stored as bytes."""


@dataclass(frozen=True)
class Sightings:
    """The K likest views of each of N objects, and the match of each of the object's P patches in them."""

    views: Tensor
    """(N, K, 3)"""
    pixels: Tensor
    """(N, P, 2) in the crop"""
    points: Tensor
    """(N, K, P, 3)"""
    weights: Tensor
    """(N, K, P)"""


@dataclass(frozen=True)
class Atlas:
    """M parts in V views."""

    views: Tensor
    """(V, 3)"""
    means: Tensor
    """(M, D)"""
    whitening: Tensor
    """(M, D, C)"""
    keys: Tensor
    """(M, V, P, C + 3) int8 `patch_keys`; 0 on padding"""
    points: Tensor
    """(M, V, P, 3) int8"""

    def look_up(self, parts: Tensor, features: Features, weights: Tensor, likely: Tensor, count: int) -> Sightings:
        """For crops of `parts` (N,), whose patches belong to them by `weights` (N, patches).

        Half of the views are the likest among the `likely` ones (N, V).
        """
        weights, chosen = weights.topk(min(PATCHES, weights.shape[1]))
        seen, pixels = (x.take_along_dim(chosen[..., None], 1) for x in (features.descriptors, features.positions))
        keys = patch_keys(seen, pixels, self.means[parts], self.whitening[parts])
        queries, own = pad(keys[..., :-1], (0, 1), value=1) / STEPS, keys[..., -1]
        batches = zip(*(x.split(1 if parts.is_cpu else 32) for x in (parts, queries)), strict=True)
        likeness = (torch.cat([self._likest(*batch) for batch in batches]) + own[..., None]).clamp(min=0)
        totals, count = (weights[:, None] @ likeness)[:, 0], min(count, len(self.views))
        views = (totals + PATCHES * likely).scatter(1, totals.topk(count // 2).indices, torch.inf).topk(count).indices
        likeness, patches = (queries[:, None] @ self.keys[parts[:, None], views].to(queries).mT).max(-1)
        points = self.points[parts[:, None, None], views[..., None], patches] / STEPS
        return Sightings(self.views[views], pixels, points, weights[:, None] * (likeness + own[:, None]).clamp(min=0))

    def _likest(self, parts: Tensor, queries: Tensor) -> Tensor:
        """(N, P, V) each query's greatest product with a patch of each view."""
        keys = self.keys.index_select(0, parts).to(fast_dtype(parts.device))
        return (keys.flatten(1, 2) @ queries.to(keys).mT).unflatten(1, keys.shape[1:3]).amax(2).mT.to(queries)


def patch_keys(descriptors: Tensor, pixels: Tensor, means: Tensor, whitening: Tensor) -> Tensor:
    """(..., P, C + 3) such that likeness less a cost for distance is a product, and so one matrix product finds it."""
    places = (pixels / SIDE - 0.5) * (2 * PLACE_WEIGHT) ** 0.5
    looks = normalize((descriptors - means[..., None, :]) @ whitening, dim=-1)
    return torch.cat([looks, places, -places.square().sum(-1, keepdim=True) / 2], -1)
