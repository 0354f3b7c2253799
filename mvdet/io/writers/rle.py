"""The instance and part masks of a batch as COCO RLEs. Only the run boundaries leave the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Rle = dict[str, Any]
type PartNames = tuple[str | None, ...]

MAX_PART_COUNT = 1 << 16
DIGIT_BITS = 5
"""COCO writes each count as signed base-32 digits, least significant first, one to a character."""
CONTINUATION_FLAG = 1 << DIGIT_BITS
DIGIT_LIMITS = 1 << np.arange(DIGIT_BITS - 1, 31, DIGIT_BITS)
"""A count whose magnitude reaches the k-th limit needs more than k digits."""


@dataclass(frozen=True)
class Runs:
    """N runs of constant instance and part that cover B images, in column-major order."""

    starts: NDArray[np.int64]
    """(N,) increasing offsets into an array of shape (B, W, H)"""
    slots: NDArray[np.int64]
    """(N,) the instance map's value"""
    parts: NDArray[np.int64]
    """(N,) the part map's value"""
    shape: tuple[int, ...]
    """B, H and W"""


@dataclass(frozen=True)
class EncodedMasks:
    """The visible pixels of one annotation."""

    instance: Rle | None
    """None if the annotation has no pixels."""
    area: int
    parts: dict[str, Rle]


def find_runs(slot_maps: Tensor, part_maps: Tensor) -> Runs:
    """Find the runs on the maps' device, and copy them to the host.

    Args:
        slot_maps: (B, H, W) integers: the instance slot of each pixel, or -1.
        part_maps: (B, H, W) integers: the part index of each pixel, valid where `slot_maps` is not -1.
    """
    _, height, width = slot_maps.shape
    # Each column starts a run, so only the boundaries are transposed, not the maps.
    differences = torch.ones_like(slot_maps)
    torch.bitwise_xor(slot_maps[:, 1:], slot_maps[:, :-1], out=differences[:, 1:])
    differences[:, 1:] |= part_maps[:, 1:] ^ part_maps[:, :-1]
    offsets = differences.flatten().nonzero()[:, 0]
    image_offsets = offsets - offsets % (height * width)
    starts, order = (image_offsets + offsets % width * height + offsets // width % height).sort()
    offsets = offsets[order]
    table = torch.stack([starts, slot_maps.take(offsets).long(), part_maps.take(offsets).long()]).cpu().numpy()
    return Runs(starts=table[0], slots=table[1], parts=table[2], shape=tuple(slot_maps.shape))


def encode_masks(runs: Runs, is_annotated: NDArray[np.bool_], part_names: Sequence[PartNames]) -> list[EncodedMasks]:
    """Encode the masks of the K annotated slots, in the order of their images and slots.

    Args:
        runs: The runs of B images.
        is_annotated: (B, S) with K true values.
        part_names: K tuples, each empty if that annotation has no parts. A part named None is not encoded.
    """
    image_count, height, width = runs.shape
    image_indices, starts = np.divmod(runs.starts, height * width)
    ends = starts + np.diff(runs.starts, append=image_count * height * width)
    # The padding is what the index -1 selects.
    is_annotated = np.pad(is_annotated, ((0, 0), (0, 1)))
    has_parts = np.array([*map(bool, part_names), False])
    slot_to_annotation = np.where(is_annotated, is_annotated.cumsum().reshape(image_count, -1) - 1, -1)
    annotation_indices = slot_to_annotation[image_indices, runs.slots]
    part_ids = np.where(has_parts[annotation_indices], annotation_indices * MAX_PART_COUNT + runs.parts, -1)

    parts: list[dict[str, Rle]] = [{} for _ in part_names]
    for part_id, rle in _encode_runs(starts, ends, part_ids, height, width).items():
        annotation_index, part_index = divmod(part_id, MAX_PART_COUNT)
        if (name := part_names[annotation_index][part_index]) is not None:
            parts[annotation_index][name] = rle
    instances = _encode_runs(starts, ends, annotation_indices, height, width)
    areas = np.bincount(annotation_indices + 1, ends - starts, len(parts) + 1)[1:].astype(int).tolist()
    return [EncodedMasks(instance=instances.get(k), area=areas[k], parts=parts[k]) for k in range(len(parts))]


def _encode_runs(starts: NDArray, ends: NDArray, mask_ids: NDArray, height: int, width: int) -> dict[int, Rle]:
    """The RLE of each non-negative value of `mask_ids` (N,). The runs of one mask are in increasing order."""
    order = np.flatnonzero(mask_ids >= 0)
    if not len(order):
        return {}
    order = order[mask_ids[order].argsort(kind="stable")]
    starts = starts[order]
    ends = ends[order]
    mask_ids = mask_ids[order]
    is_first = np.diff(mask_ids, prepend=-1) > 0
    gaps = starts - np.where(is_first, 0, np.roll(ends, 1))
    # Adjacent runs of one mask are merged.
    opens_run = is_first | (gaps > 0)
    ends = ends[np.roll(opens_run, -1)]
    counts = np.stack([gaps[opens_run], ends - starts[opens_run]], 1).ravel()
    # A mask that does not reach the last pixel ends with a count of background pixels.
    is_last = np.roll(is_first[opens_run], -1)
    stops = 2 * np.flatnonzero(is_last) + 2
    tails = height * width - ends[is_last]
    counts = np.insert(counts, stops[tails > 0], tails[tails > 0])
    strings = _compress_counts(counts.astype(np.int32), stops + (tails > 0).cumsum())
    rles = ({"size": [height, width], "counts": string} for string in strings)
    return dict(zip(mask_ids[is_first].tolist(), rles, strict=True))


def _compress_counts(counts: NDArray[np.int32], stops: NDArray) -> list[str]:
    """COCO's strings for the concatenated `counts` of M masks, which end at the indices `stops` (M,)."""
    # From a mask's fourth count on, the difference from the count two before it is stored.
    values = counts - np.roll(counts, 2)
    leading_indices = (np.append(0, stops[:-1])[:, None] + np.arange(3)).clip(max=len(counts) - 1)
    values[leading_indices] = counts[leading_indices]
    magnitudes = np.maximum(values, ~values)
    digit_counts = np.ones(len(values), np.uint8)
    for limit in DIGIT_LIMITS[magnitudes.max() >= DIGIT_LIMITS].tolist():
        digit_counts += magnitudes >= limit
    offsets = np.append(0, digit_counts.astype(np.int64).cumsum())  # A cast inside cumsum holds the GIL.
    characters = np.empty(offsets[-1], np.uint8)
    positions = offsets[:-1]
    while len(values):
        continues = digit_counts > 1
        characters[positions] = ord("0") + (values & (CONTINUATION_FLAG - 1)) + continues * CONTINUATION_FLAG
        remaining = np.flatnonzero(continues)
        values = values[remaining] >> DIGIT_BITS
        positions = positions[remaining] + 1
        digit_counts = digit_counts[remaining] - 1
    text = characters.tobytes().decode("ascii")
    return [text[start:stop] for start, stop in pairwise([0, *offsets[stops].tolist()])]
