"""A linear template on HOG features for each class and view bin."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from mvdet.detectors.hog.descriptors import DESCRIPTORS
from mvdet.detectors.hog.histograms import CELL, cell_histograms, gradient_votes
from mvdet.detectors.hog.settings import HogSettings
from mvdet.detectors.windows.detector import WindowDetector
from mvdet.detectors.windows.view_bins import ViewBins

UNTRAINED = -100.0
"""The response of a bin that has had no example."""
BYTES_PER_CHANNEL = 48
"""The working memory of one cell of a feature or response map, with its temporaries."""


class HogDetector(WindowDetector):
    """`templates` (K, D, h, w) are zero beyond each bin's own window; `biases` are (K,)."""

    method = "hog"
    cell = CELL
    settings_type = HogSettings
    templates: Tensor
    biases: Tensor
    votes: Tensor

    def __init__(self, classes: Sequence[str], bins: ViewBins, settings: HogSettings) -> None:
        super().__init__(classes, bins, settings, settings.margin)
        self.normalise, channels = DESCRIPTORS[settings.descriptor]
        self.register_buffer("templates", torch.zeros(len(bins.labels), channels, *(2 * n + 1 for n in self.reach)))
        self.register_buffer("biases", torch.full((len(bins.labels),), UNTRAINED))
        self.register_buffer("votes", gradient_votes(), persistent=False)

    @property
    def bytes_per_cell(self) -> int:
        return BYTES_PER_CHANNEL * (self.templates.shape[1] + len(self.templates))

    def cells(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        return cell_histograms(images, self.votes, mask)

    def features(self, cells: Tensor, inside: Tensor) -> Tensor:
        return self.normalise(cells, inside)

    def respond(self, features: Tensor) -> Tensor:
        features = features.contiguous(memory_format=torch.channels_last)
        # Two rows at a time: a few templates alone would leave half of the processor's lanes idle.
        pairs = torch.stack([pad(self.templates, (0, 0, row, 1 - row)) for row in (0, 1)], 1).flatten(0, 1)
        rows, columns = self.reach
        responses = conv2d(features, pairs, self.biases.repeat_interleave(2), (2, 1), (rows + 1, columns))
        return responses.unflatten(1, (-1, 2)).transpose(2, 3).flatten(2, 3)[:, :, 1 : 1 + features.shape[2]]
