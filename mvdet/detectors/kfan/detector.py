"""A k-fan of edge patches for each class and view bin."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from mvdet.detectors.kfan.edges import CELL, LABELS, edge_labels, one_hot_labels
from mvdet.detectors.kfan.inference import IMPOSSIBLE, best_placing
from mvdet.detectors.kfan.settings import KfanSettings
from mvdet.detectors.windows.detector import WindowDetector
from mvdet.detectors.windows.view_bins import ViewBins

BYTES_PER_CHANNEL = 40
"""The working memory of one cell of a label, texture or part score map, with its temporaries."""


class KfanDetector(WindowDetector):
    """Each of K bins has P parts, the first k of them its references. Pairs are along y and x, in cells.

    - `appearances` (K, P, 16, s, s): the log-likelihood ratio of each edge label at each cell of a part's patch
    - `anchors` (K, P, 2): a part's mean place, from the window's centre
    - `variances` and `leans` (K, P, 2): its spread given the references, and how far it follows the second
    - `background` (16,): how common each label is, and `textures` (T, 16): the log ratios to that of T kinds of clutter
    """

    method = "kfan"
    cell = CELL
    settings_type = KfanSettings
    appearances: Tensor
    anchors: Tensor
    variances: Tensor
    leans: Tensor
    background: Tensor
    textures: Tensor

    def __init__(self, classes: Sequence[str], bins: ViewBins, settings: KfanSettings) -> None:
        super().__init__(classes, bins, settings, settings.radius + settings.play)
        parts, side = (len(bins.labels), settings.parts), 2 * settings.radius + 1
        self.register_buffer("appearances", torch.zeros(*parts, LABELS, side, side))
        self.register_buffer("anchors", torch.zeros(*parts, 2, dtype=torch.long))
        self.register_buffer("variances", torch.ones(*parts, 2))
        self.register_buffer("leans", torch.zeros(*parts, 2))
        self.register_buffer("background", torch.full((LABELS,), 1 / LABELS))
        self.register_buffer("textures", torch.zeros(settings.textures, LABELS))

    @property
    def bytes_per_cell(self) -> int:
        return BYTES_PER_CHANNEL * (LABELS + len(self.textures) + self.anchors.shape[:2].numel())

    def cells(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        return edge_labels(images, mask)

    def features(self, cells: Tensor, inside: Tensor) -> Tensor:
        """There is no edge beyond the picture. Were it no evidence instead, windows would be drawn out of it."""
        return one_hot_labels(cells)

    def clutter(self, features: Tensor) -> Tensor:
        """(B, 1, H - s + 1, W - s + 1) the log-likelihood ratio of each patch, as the texture that explains it best."""
        side, ratios = self.appearances.shape[-1], torch.einsum("tl,blhw->bthw", self.textures, features)
        return ratios.unfold(2, side, 1).sum(-1).unfold(3, side, 1).sum(-1).amax(1, keepdim=True)

    def respond(self, features: Tensor) -> Tensor:
        scores = conv2d(features, self.appearances.flatten(0, 1)) - self.clutter(features)
        scores = pad(scores, (self.settings.radius,) * 4, value=IMPOSSIBLE)
        fan = self.anchors, self.variances, self.leans, self.settings.k, self.settings.play
        return best_placing(scores.unflatten(1, self.anchors.shape[:2]), *fan, self.reach)
