"""Each class's mean feature map from each direction, whitened.

A trained network leans on details that renders have and photos lack, and then confuses front with back or above with
below. Means have no such details, so the two together choose the view better than either.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad
from torchvision.ops import roi_align

from mvdet.feature_maps.learned.view_bins import BINS, bin_centres
from mvdet.feature_maps.zoom import windows_round
from mvdet.geometry.viewpoint import view_to_rotation

CELLS = 8
CHANNELS = 96
AZIMUTHS = tuple(range(0, 360, 15))
ELEVATIONS = tuple(range(-80, 81, 20))
POOLED_OVER = 17.0
"""Degrees round its direction from which a template takes its examples."""
BACKGROUND_WEIGHT = 0.2


def object_cells(grid: Tensor, boxes: Tensor) -> Tensor:
    """Maps (B, rows, columns, D) resampled in squares round boxes (B, K, 4), in patches: (B, K, CELLS², D)."""
    image_indices = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)[:, None, None]
    rois = torch.cat([image_indices.expand(-1, boxes.shape[1], 1), windows_round(boxes, 1.0)], -1).flatten(0, 1)
    cells = roi_align(grid.permute(0, 3, 1, 2), rois, CELLS, sampling_ratio=2, aligned=True)
    return cells.flatten(2).mT.unflatten(0, boxes.shape[:2])


class ViewTemplates(nn.Module):
    """Until a class is fitted, it has no preference."""

    means: Tensor
    whitening: Tensor
    templates: Tensor
    to_bins: Tensor

    def __init__(self, dimensions: int, classes: int) -> None:
        super().__init__()
        channels, count = min(CHANNELS, dimensions), len(AZIMUTHS) * len(ELEVATIONS)
        self.register_buffer("means", torch.zeros(classes, dimensions))
        self.register_buffer("whitening", torch.zeros(classes, dimensions, channels))
        self.register_buffer("templates", torch.zeros(classes, count, CELLS**2 * channels))
        bins = torch.cartesian_prod(bin_centres(0, self.means.device), bin_centres(1, self.means.device))
        self.register_buffer("to_bins", _nearness(bins, _directions(), 8.0), persistent=False)

    def fit(self, label: int, cells: Tensor, presence: Tensor, views: Tensor) -> None:
        """From examples' `object_cells` (N, CELLS², D), the object's share of each (N, CELLS², 1), and views."""
        weights = BACKGROUND_WEIGHT + (1 - BACKGROUND_WEIGHT) * presence
        self.means[label] = (cells * weights).sum((0, 1)) / weights.sum()
        cells = cells - self.means[label]
        variances, axes = torch.linalg.eigh((cells * weights).flatten(0, 1).T @ cells.flatten(0, 1) / weights.sum())
        self.whitening[label] = (axes / (variances + variances.mean() / 2).sqrt())[:, -self.whitening.shape[-1] :]
        examples = (normalize(cells @ self.whitening[label], dim=-1) * weights).flatten(1)
        # An example of unknown azimuth counts a little in every direction, and one of unknown elevation as level.
        known = views[:, 0].isfinite()
        nearness = _nearness(_directions().to(views), views[known, :2].nan_to_num(), POOLED_OVER)
        pooled = known.sum() * nearness @ examples[known] + examples[~known].sum(0)
        self.templates[label] = normalize(pooled, dim=1)

    def forward(self, cells: Tensor, labels: Tensor) -> Tensor:
        """How well `object_cells` (B, K, CELLS², D) of classes (B, K) match each direction: cosines (B, K, 36, 19)."""
        seen = (
            normalize((cells - self.means[labels][..., None, :]) @ self.whitening[labels], dim=-1).flatten(-2) / CELLS
        )
        by_class = (seen @ self.templates.flatten(0, 1).T).unflatten(-1, self.templates.shape[:2])
        return (by_class.take_along_dim(labels[..., None, None], -2)[..., 0, :] @ self.to_bins.T).unflatten(
            -1, BINS[:2]
        )

    def likeness(self, descriptors: Tensor, match: Tensor, labels: Tensor) -> Tensor:
        """(B, K) in 0..1, from objects' summed descriptors (B, K, D) and their `match`.

        The network never saw most things, and takes some, such as a glossy helmet, for the nearest class. Those lie
        far from the class's mean, and from all its templates.
        """
        overall = torch.cosine_similarity(descriptors, self.means[labels], dim=-1) / 0.6
        by_view = match.amax((-2, -1)) / 0.25
        likeness = overall.clamp(0.01, 1) ** 0.5 * by_view.clamp(0.01, 1) ** 0.3
        return likeness.where(self.means[labels].any(-1), 1)


def _directions() -> Tensor:
    return torch.cartesian_prod(torch.tensor(AZIMUTHS), torch.tensor(ELEVATIONS)).float()


def _nearness(first: Tensor, second: Tensor, spread: float) -> Tensor:
    """(A, B) weights, adding up to 1 in each row, between (azimuth, elevation) pairs (A, 2) and (B, 2)."""
    first, second = (view_to_rotation(pad(views, (0, 1)))[:, 2] for views in (first, second))
    return (-((first @ second.T).clamp(-1, 1).acos().rad2deg() / spread).square() / 2).softmax(1)
