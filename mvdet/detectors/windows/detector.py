"""A detector that slides a window for each view bin over a pyramid, and keeps the largest responses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.detectors.windows.pyramid import Pyramid, Size, compute_level_sizes, compute_padded_sizes
from mvdet.detectors.windows.settings import WindowSearch
from mvdet.detectors.windows.view_bins import ViewBins
from mvdet.feature_maps.merge import discount_parts, suppress
from mvdet.feature_maps.objects import Detector, Objects
from mvdet.features.batching import get_batch_size
from mvdet.geometry.lens import Lens
from mvdet.io.model_folder import SavedModel

CANDIDATES = 64
"""The most peaks of one bin that go to non-maximum suppression."""
MAX_NMS_BOX_COUNT = 1 << 16
"""Of one batch. NMS on CUDA takes a bit for each pair of boxes."""
BYTES_PER_SOURCE_PIXEL = 32
BYTES_PER_LEVEL_PIXEL = 120
BYTES_PER_BOX_PAIR = 64


class WindowDetector(Detector):
    """Has K bins, each with a class, an azimuth, a shape (see `ViewBins`) and a `calibration` (K, 2)."""

    cell: ClassVar[int]
    """A cell's side, in pixels."""
    settings_type: ClassVar[Any]
    labels: Tensor
    azimuths: Tensor
    shapes: Tensor
    calibration: Tensor

    def __init__(self, classes: Sequence[str], bins: ViewBins, settings: Any, margin: float) -> None:
        """A window takes in `margin` cells round its box."""
        super().__init__()
        self.classes, self.settings, self.search = tuple(classes), settings, settings.search
        for name, values in vars(bins).items():
            self.register_buffer(name, values.clone())
        self.register_buffer("calibration", bins.shapes.new_tensor([1, 0]).repeat(len(bins.labels), 1))
        columns, rows = (bins.shapes.amax(0) / 2 + margin).int().tolist()
        self.reach: Size = rows, columns
        self.shortest = float(bins.shapes.min())

    @property
    def bytes_per_cell(self) -> int:
        """The peak working memory of `features` and `respond` for each cell of a canvas."""
        raise NotImplementedError

    def cells(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, C, h, w) for `images` (B, 3, h × cell, w × cell) in 0..255.

        Pixels outside the bool `mask` (B, h × cell, w × cell) are replicated padding, and contribute to no cell.
        """
        raise NotImplementedError

    def features(self, cells: Tensor, inside: Tensor) -> Tensor:
        """(B, D, H, W) for `cells` (B, C, H, W), of which those not `inside` (B, H, W) lie beyond the image."""
        raise NotImplementedError

    def respond(self, features: Tensor) -> Tensor:
        """(B, K, H, W) each bin's response to the window round each cell."""
        raise NotImplementedError

    def covered(self, margin: float) -> Tensor:
        """(K, h, w) the cells of a window whose centres lie within `margin` of each bin's box."""
        rows, columns = (torch.arange(-n, n + 1, device=self.shapes.device).abs() for n in self.reach)
        limits = self.shapes[:, None, None] / 2 + margin
        return (rows[:, None] <= limits[..., 1]) & (columns <= limits[..., 0])

    def scales(self, height: int, width: int) -> list[float]:
        """From the finest that the search allows, to where a window no longer fits."""
        first = min(self.search.zoom, self.search.side / max(height, width))
        octaves = math.log2(first * min(height, width) / (self.cell * self.shortest))
        return [first * 2 ** (-n / self.search.octave) for n in range(max(1, int(octaves * self.search.octave) + 1))]

    def build_feature_pyramid(
        self, images: Sequence[Tensor], scales: Sequence[Sequence[float]] | None = None
    ) -> tuple[Pyramid, Tensor]:
        """The pyramids of B `images` and their features (B, D, h, w). See `Pyramid.from_images` for the arguments."""
        scales = scales or [self.scales(*image.shape[1:]) for image in images]
        pyramid = Pyramid.from_images(images, scales, self.cell, self.reach, self.cells)
        return pyramid, self.features(pyramid.cells, pyramid.inside)

    def split_batch(
        self, images: Sequence[Tensor], scales: Sequence[Sequence[float]] | None = None, box_pair_count: int = 0
    ) -> Iterator[slice]:
        """Yield the slices of `images` that the device has memory for.

        Args:
            images, scales: As for `build_feature_pyramid`.
            box_pair_count: How many pairs of boxes the caller compares in each image.
        """
        if not images:
            return
        scales = scales or [self.scales(*image.shape[1:]) for image in images]
        sizes = compute_padded_sizes(
            [compute_level_sizes(*pair, self.cell) for pair in zip(images, scales, strict=True)]
        )
        image_bytes = (
            BYTES_PER_SOURCE_PIXEL * max(image.shape[1:].numel() for image in images)
            + BYTES_PER_LEVEL_PIXEL * math.prod(sizes[0]) * self.cell**2
            + self.bytes_per_cell * sum((rows + self.reach[0]) * (columns + self.reach[1]) for rows, columns in sizes)
            + BYTES_PER_BOX_PAIR * box_pair_count
        )
        max_batch_size = max(MAX_NMS_BOX_COUNT // (len(self.labels) * CANDIDATES), 1)
        step = min(get_batch_size(images[0].device, image_bytes), max_batch_size)
        yield from (slice(start, start + step) for start in range(0, len(images), step))

    def forward(self, image: Tensor, camera: Tensor | None = None, distortion: Tensor | None = None) -> Objects:
        return self.detect_objects([image])[0]

    def batch(self, images: Sequence[Tensor], lenses: Sequence[Lens] = ()) -> list[Objects]:
        chunks = self.split_batch(images, box_pair_count=(len(self.labels) * CANDIDATES) ** 2)
        return [objects for chunk in chunks for objects in self.detect_objects(images[chunk])]

    def detect_objects(self, images: Sequence[Tensor]) -> list[Objects]:
        """The objects in each of `images` (3, H, W), which are searched as one batch."""
        pyramid, features = self.build_feature_pyramid(images)
        responses, cell_indices = find_peaks(self.respond(features), pyramid.inside, CANDIDATES)
        scores = (responses * self.calibration[:, :1] + self.calibration[:, 1:]).sigmoid().flatten(1)
        boxes = pyramid.compute_boxes(cell_indices, self.shapes).flatten(1, 2)
        bins = torch.arange(scores.shape[1], device=scores.device) // cell_indices.shape[2]
        labels = self.labels[bins].expand_as(scores)

        # Side by side, the boxes of different images cannot overlap, so one NMS call serves the batch.
        image_indices = torch.arange(len(images), device=scores.device)[:, None]
        shifted_boxes = boxes.clone()
        shifted_boxes[..., ::2] += image_indices[..., None] * max(image.shape[2] for image in images)
        keep_indices = suppress(shifted_boxes.flatten(0, 1), scores.flatten(), labels.flatten(), self.search.overlap)
        is_kept = scores.new_zeros(scores.numel(), dtype=torch.bool).index_fill_(0, keep_indices, True)
        scores = scores.where(is_kept.view_as(scores), 0)
        counts = scores.count_nonzero(1).tolist()

        scores, indices = scores.topk(max(counts))
        rows, columns = scores.nonzero(as_tuple=True)
        scores = torch.vmap(discount_parts)(boxes[image_indices, indices], scores, labels[image_indices, indices])
        scores, order = scores.sort(descending=True, stable=True)
        indices = indices.gather(1, order)[rows, columns]
        views = pad(self.azimuths[bins[indices], None], (0, 2), value=math.nan)
        fields = (labels[rows, indices], scores[rows, columns], boxes[rows, indices], views)
        return [
            Objects(labels=image_labels, scores=image_scores, boxes=image_boxes, views=image_views)
            for image_labels, image_scores, image_boxes, image_views in zip(
                *(values.split(counts) for values in fields), strict=True
            )
        ]

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "settings": asdict(replace(self.settings, search=self.search))}

    @classmethod
    def restore(cls, saved: SavedModel) -> Self:
        values = saved.description["settings"]
        settings = cls.settings_type(**values | {"search": WindowSearch(**values["search"])})
        bins = ViewBins(*(saved.tensors[name] for name in ("labels", "azimuths", "shapes")))
        detector = cls(saved.description["classes"], bins, settings)  # type: ignore[call-arg]
        detector.load_state_dict(saved.tensors)
        return detector.eval()


def find_peaks(responses: Tensor, inside: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values and cell indices (B, K, count) of the highest local maxima; the values are -inf past the last.

    Args:
        responses: (B, K, H, W).
        inside: (B, H, W) the cells that may hold a peak.
        count: The number of peaks for each bin, which is limited to H × W.
    """
    padded = pad(responses.contiguous() + inside[:, None].log(), (1, 1, 1, 1), value=-torch.inf)
    maxima = padded[:, :, :-2].maximum(padded[:, :, 1:-1]).maximum(padded[:, :, 2:])
    maxima = maxima[..., :-2].maximum(maxima[..., 2:]).maximum(maxima[..., 1:-1])
    centres = padded[..., 1:-1, 1:-1]
    peaks = centres.where(centres >= maxima, -torch.inf).flatten(2)
    values, cell_indices = peaks.topk(min(count, peaks.shape[2]))
    return values, cell_indices
