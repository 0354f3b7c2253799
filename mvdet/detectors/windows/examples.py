"""The windows of labelled images that a detector learns from: the best on each object, and hard negatives."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.detectors.data.shots import Shot
from mvdet.detectors.windows.detector import WindowDetector, find_peaks
from mvdet.detectors.windows.pyramid import cut_windows
from mvdet.detectors.windows.view_bins import open_bins
from mvdet.geometry.boxes import box_area, box_centre, overlap, share_inside
from mvdet.render.draws import Draws
from mvdet.utils.device import copy_to_device

MIN_POSITIVE_IOU = 0.5
SUFFICIENT_IOU = 0.7
IOU_TOLERANCE = 0.05
"""A positive has `SUFFICIENT_IOU` with its object, or is within this of the best window's IoU."""
MAX_NEGATIVE_IOU = 0.3
RELATIVE_SCALES = (2**0.2, 1, 2**-0.2)
"""At which an object is searched, relative to the scale that gives it a window's area."""
MAX_SCALE = 3.0
"""An object that must be enlarged more has too little detail to learn from."""
CROP_MARGIN = 2.5
"""Cells around an object's window."""
PEAKS_PER_NEGATIVE = 4
PEAKS_PER_OBJECT = 16


@dataclass(frozen=True)
class Windows:
    image_indices: Tensor
    """(N,)"""
    bins: Tensor
    """(N,)"""
    responses: Tensor
    """(N,)"""
    features: Tensor
    """(N, D, h, w)"""


@dataclass(frozen=True)
class _ObjectCrops:
    """A crop around each of N objects."""

    images: list[Tensor]
    """(3, h, w) uint8"""
    scales: list[list[float]]
    image_indices: Tensor
    """(N,) of the source images"""
    boxes: Tensor
    """(N, 4) in pixels of the crops"""
    labels: Tensor
    """(N,)"""
    azimuths: Tensor
    """(N,)"""


def extract_positive_windows(detector: WindowDetector, shots: Sequence[Shot], is_trained: bool) -> Iterator[Windows]:
    """Yield, in batches, one window on each object of `shots` that a bin fits.

    If the `detector` `is_trained`, it is the largest response among the bins next to the object's azimuth, or among
    all if that is unknown. Otherwise it is the nearest bin's window of highest IoU, and an object of unknown azimuth
    is left out unless that bin has none either.
    """
    if not shots:
        return
    crops = _crop_objects(detector, shots)
    azimuth_tolerance = 360 / detector.settings.bins if is_trained else 0
    for chunk in detector.split_batch(crops.images, crops.scales):
        pyramid, features = detector.build_feature_pyramid(crops.images[chunk], crops.scales[chunk])
        inside = pyramid.inside.flatten(1)
        cell_indices = inside.any(0).nonzero()[:, 0]
        azimuths = crops.azimuths[chunk]
        is_eligible = open_bins(
            detector.labels, detector.azimuths, crops.labels[chunk, None], azimuths[:, None], azimuth_tolerance
        )
        ious = overlap(pyramid.compute_boxes(cell_indices[None, None], detector.shapes), crops.boxes[chunk, None, None])
        ious = (ious * is_eligible[..., None] * inside[:, None, cell_indices]).flatten(1)
        best_ious = ious.amax(1)
        responses = detector.respond(features).flatten(2)[..., cell_indices].flatten(1) if is_trained else ious
        min_ious = (best_ious - IOU_TOLERANCE).clamp(max=SUFFICIENT_IOU)
        responses, best_indices = responses.where(ious >= min_ious[:, None], -torch.inf).max(1)
        bins = best_indices // len(cell_indices)
        is_positive = best_ious >= MIN_POSITIVE_IOU
        if not is_trained:
            is_positive &= ~azimuths.isnan() | detector.azimuths[bins].isnan()
        crop_indices = is_positive.nonzero()[:, 0]
        centres = cell_indices[best_indices[crop_indices] % len(cell_indices)]
        yield Windows(
            image_indices=crops.image_indices[chunk][crop_indices],
            bins=bins[crop_indices],
            responses=responses[crop_indices],
            features=cut_windows(features, crop_indices, centres, detector.reach),
        )


def mine_hard_negatives(
    detector: WindowDetector,
    shots: Sequence[Shot],
    count: int,
    min_response: float = -math.inf,
    rng: Draws | None = None,
) -> Iterator[Windows]:
    """Yield, in batches, each bin's `count` largest responses in each of `shots` that lie off its class's objects.

    Only responses above `min_response` count. With `rng`, uniform random values replace the responses.
    """
    images = [shot.picture for shot in shots]
    max_peak_count = PEAKS_PER_NEGATIVE * count + PEAKS_PER_OBJECT * max((len(shot.boxes) for shot in shots), default=0)
    for chunk in detector.split_batch(images, box_pair_count=len(detector.labels) * max_peak_count**2):
        pyramid, features = detector.build_feature_pyramid(images[chunk])
        if rng is None:
            responses = detector.respond(features)
        else:
            responses = rng.uniform(0, 1, len(features), len(detector.labels), *features.shape[2:])
            responses = copy_to_device(responses, features.device)
        object_boxes, object_labels, is_ignored = _pad_objects(shots[chunk])
        peak_count = PEAKS_PER_NEGATIVE * count + PEAKS_PER_OBJECT * object_labels.shape[1]
        values, cell_indices = find_peaks(responses, pyramid.inside, peak_count)
        peak_counts = PEAKS_PER_NEGATIVE * count + PEAKS_PER_OBJECT * (object_labels >= 0).sum(1)
        is_negative = torch.arange(values.shape[2], device=values.device) < peak_counts[:, None, None]
        is_negative = is_negative & (values > min_response)

        # The pairs below are (B, K, peaks, objects).
        boxes = pyramid.compute_boxes(cell_indices, detector.shapes)[..., None, :]
        object_boxes = object_boxes[:, None, None]
        is_on_object = overlap(boxes, object_boxes) > MAX_NEGATIVE_IOU
        is_on_object |= is_ignored[:, None, None] & (share_inside(boxes, object_boxes) > MIN_POSITIVE_IOU)
        is_negative &= ~(is_on_object & (detector.labels[:, None, None] == object_labels[:, None, None])).any(3)
        # One location responds at several scales, and would displace the other negatives.
        is_duplicate = (overlap(boxes, boxes.transpose(2, 3)) > MIN_POSITIVE_IOU).tril(-1)
        is_negative &= ~(is_duplicate & is_negative[:, :, None]).any(3)
        is_negative &= is_negative.cumsum(2) <= count
        indices = is_negative.nonzero(as_tuple=True)
        yield Windows(
            image_indices=indices[0] + chunk.start,
            bins=indices[1],
            responses=values[indices],
            features=cut_windows(features, indices[0], cell_indices[indices], detector.reach),
        )


def _crop_objects(detector: WindowDetector, shots: Sequence[Shot]) -> _ObjectCrops:
    """Crop the objects of `shots` that are neither ignored, too small nor outside their image."""
    boxes = torch.cat([shot.boxes for shot in shots])
    is_ignored = torch.cat([shot.ignored for shot in shots])
    scales = detector.shapes[0].prod().sqrt() * detector.cell / box_area(boxes).sqrt()
    radii = (copy_to_device(torch.tensor(detector.reach[::-1]), boxes.device) + CROP_MARGIN) * detector.cell
    radii = radii / scales[:, None]
    bounds = torch.cat([box_centre(boxes) - radii, box_centre(boxes) + radii], 1).round().clamp(min=0)
    source_indices = [index for index, shot in enumerate(shots) for _ in range(len(shot.boxes))]

    images = []
    crop_scales = []
    rows = []
    host_scales = scales.masked_fill(is_ignored, torch.inf).tolist()
    for index, (scale, (left, top, right, bottom)) in enumerate(zip(host_scales, bounds.int().tolist(), strict=True)):
        if scale <= MAX_SCALE and (crop := shots[source_indices[index]].picture[:, top:bottom, left:right]).numel():
            images.append(crop)
            crop_scales.append([scale * factor for factor in RELATIVE_SCALES])
            rows.append((index, source_indices[index]))
    object_indices, image_indices = copy_to_device(torch.tensor(rows, dtype=torch.long).view(-1, 2), boxes.device).T
    return _ObjectCrops(
        images=images,
        scales=crop_scales,
        image_indices=image_indices,
        boxes=(boxes - bounds[:, :2].repeat(1, 2))[object_indices],
        labels=torch.cat([shot.labels for shot in shots])[object_indices],
        azimuths=torch.cat([shot.views for shot in shots])[object_indices, 0],
    )


def _pad_objects(shots: Sequence[Shot]) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes (B, M, 4), labels (B, M) and ignore flags (B, M) of `shots`. Padding has the label -1."""
    counts = [len(shot.boxes) for shot in shots]
    ends = accumulate(counts)
    rows = [[*range(end - count, end), *[-1] * (max(counts) - count)] for count, end in zip(counts, ends, strict=True)]
    indices = copy_to_device(torch.tensor(rows, dtype=torch.long), shots[0].boxes.device)
    boxes = pad(torch.cat([shot.boxes for shot in shots]), (0, 0, 0, 1))
    labels = pad(torch.cat([shot.labels for shot in shots]), (0, 1), value=-1)
    is_ignored = pad(torch.cat([shot.ignored for shot in shots]), (0, 1))
    return boxes[indices], labels[indices], is_ignored[indices]
