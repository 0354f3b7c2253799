"""3D Feature Maps: features of rendered views, each with its pose, its point in 3D and its weight (3.3, 3.4)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from tqdm import tqdm

from mvdet.feature_maps.codebook.grid import PoseGrid
from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.features.base import Extractor
from mvdet.features.batching import get_batch_size
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.render.backdrops import Backdrops
from mvdet.render.bank import MeshBank
from mvdet.render.draws import Draws
from mvdet.render.renderer import Rendering, render
from mvdet.utils.device import copy_to_device

NEAREST_FILL = 0.95
"""The share of the picture that the unit sphere spans at the nearest distance."""
BYTES_PER_PIXEL = 512
"""The peak working memory of a rendered pixel, with its share of the features and their distance matrices."""
UNUSED_MAPS = ("depth", "normals", "parts")


@dataclass(frozen=True)
class FeatureMap:
    """E features of one class."""

    descriptors: Tensor
    """(E, D), of unit length"""
    points: Tensor
    """(E, 3)"""
    cells: Tensor
    """(E,) the cell of the pose grid that each was seen from"""
    weights: Tensor
    """(E,) adding up to 1 in each rendered view"""


class _SurfaceFeatures(NamedTuple):
    """The features of B rendered views, padded to one length N."""

    descriptors: Tensor
    """(B, N, D), of unit length"""
    points: Tensor
    """(B, N, 3) on the mesh"""
    is_valid: Tensor
    """(B, N) False for padding, and for features off the mesh"""


@dataclass(frozen=True)
class FeatureMapBuilder:
    extractor: Extractor
    bank: MeshBank
    real: Backdrops
    synthetic: Backdrops
    settings: CodebookSettings
    renderer: str = "auto"

    @torch.no_grad()
    def __call__(self, name: str, meshes: Tensor, rng: Draws) -> FeatureMap:
        """The feature map of the class `name`, whose meshes have the indices `meshes` (M,) in the bank."""
        grid = PoseGrid.of(self.settings)
        views = self._sample_views(meshes.cpu(), len(grid), rng)
        renders_per_view = len(grid.variations) if self.settings.filtering else 1
        batch_size = get_batch_size(self.bank.device, BYTES_PER_PIXEL * renders_per_view * self.settings.size**2)
        batches = []
        with tqdm(total=len(views), desc=f"Harvesting {name}", unit="view", disable=None) as progress:
            for batch in views.split(batch_size):
                batches.append(self._harvest_views(batch[:, 0], batch[:, 1], grid, rng))
                progress.update(len(batch))
        return FeatureMap(**{key: torch.cat([vars(batch)[key] for batch in batches]) for key in vars(batches[0])})

    def _sample_views(self, meshes: Tensor, cell_count: int, rng: Draws) -> Tensor:
        """(V, 2) pairs of mesh index and cell. Every cell gets a mesh before any gets a second."""
        mesh_order = rng.uniform(0, 1, cell_count, len(meshes)).argsort(1).T
        cell_order = rng.uniform(0, 1, cell_count).argsort().expand_as(mesh_order)
        return torch.stack([meshes[mesh_order], cell_order], -1).view(-1, 2)[: self.settings.views_per_class]

    def _harvest_views(self, meshes: Tensor, cells: Tensor, grid: PoseGrid, rng: Draws) -> FeatureMap:
        """The features of `meshes` (V,) seen from the `cells` (V,) of `grid`. Both are on the host."""
        poses = grid.poses.view(-1, 3)[cells]
        rendering = self._render_views(meshes, poses)
        features = self._extract_features(rendering, torch.ones_like(rendering.colour))
        weights = features.is_valid.float()
        if self.settings.filtering:
            varied_poses = (poses[:, None] + grid.variations).flatten(0, 1)
            varied = self._render_views(meshes.repeat_interleave(len(grid.variations)), varied_poses)
            weights *= self._compute_stability(features, varied, rng)
            ranks = weights.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            weights *= ranks < self.settings.keep * features.is_valid.sum(1, keepdim=True)
        indices = weights.nonzero(as_tuple=True)
        return FeatureMap(
            descriptors=features.descriptors[indices],
            points=features.points[indices],
            cells=copy_to_device(cells, weights.device)[indices[0]],
            weights=normalize(weights, p=1)[indices],
        )

    def _render_views(self, meshes: Tensor, poses: Tensor) -> Rendering:
        """Render `meshes` (B,) at `poses` (B, 3) of azimuth, elevation and distance."""
        size = self.settings.size
        poses = copy_to_device(poses, self.bank.device)
        focal = poses.new_full((len(poses),), NEAREST_FILL * size / 2 * min(self.settings.distances))
        return render(
            self.bank,
            copy_to_device(meshes, self.bank.device),
            rotation=view_to_rotation(pad(poses[:, :2], (0, 1))),
            translation=pad(poses[:, 2:], (2, 0)),
            camera=intrinsics(focal, poses.new_full((2,), size / 2)),
            size=(size, size),
            skip=UNUSED_MAPS,
            backend=self.renderer,
        )

    def _extract_features(self, rendering: Rendering, backgrounds: Tensor) -> _SurfaceFeatures:
        """The features of `rendering` over `backgrounds` (B, 3, H, W), back-projected onto the mesh."""
        mask = rendering.mask
        features = self.extractor.extract_on(rendering.over(backgrounds), mask)
        x, y = features.positions.long().clamp(0, self.settings.size - 1).unbind(-1)
        view_indices = torch.arange(len(x), device=x.device)[:, None]
        return _SurfaceFeatures(
            descriptors=normalize(features.descriptors, dim=-1),
            points=rendering.xyz[view_indices, :, y, x],
            is_valid=features.valid & mask[view_indices, y, x],
        )

    def _compute_stability(self, features: _SurfaceFeatures, varied: Rendering, rng: Draws) -> Tensor:
        """(V, N) the fraction of varied poses and backgrounds in which each of `features` has a match.

        `varied` holds the same number of consecutive renderings for each of the V views.
        """
        image_count = len(varied.colour)
        view_count = len(features.points)
        size = (self.settings.size, self.settings.size)
        has_match = []
        for source in (None, self.real, self.synthetic):
            backgrounds = torch.ones_like(varied.colour) if source is None else source.sample(image_count, size, rng)
            candidates = self._extract_features(varied, backgrounds)
            # All candidates of a view form one list, so that its features need no copy for each variation.
            descriptors, points, is_valid = (
                values.unflatten(0, (view_count, -1)).flatten(1, 2) for values in candidates
            )
            is_match = torch.cdist(points, features.points) < self.settings.same_point
            is_match &= torch.cdist(descriptors, features.descriptors) < self.settings.same_look
            is_match &= is_valid[..., None]
            has_match.append(is_match.unflatten(1, (image_count // view_count, candidates.points.shape[1])).any(2))
        return torch.cat(has_match, 1).float().mean(1)
