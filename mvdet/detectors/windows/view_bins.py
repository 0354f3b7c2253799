"""Which windows a detector has: one for each class and azimuth bin, and a few more for objects that fit none."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.geometry.viewpoint import angle_gap

FEWEST = 4
"""Objects that a bin needs, mirror images included."""
ODD = 0.3
"""An object of unknown view fits no bin if the logarithm of its aspect ratio is this far from all of theirs."""
ODD_GROUP, ODD_GROUPS = 24, 3
"""Objects for each window that has no azimuth, and the most such windows in a class."""
LONGEST = math.log(4)


@dataclass(frozen=True)
class ViewBins:
    labels: Tensor
    """(K,)"""
    azimuths: Tensor
    """(K,) NaN for a bin that gathers objects by their shape"""
    shapes: Tensor
    """(K, 2) the width and height of its objects' box, in cells"""


def lay_out_bins(labels: Tensor, azimuths: Tensor, sizes: Tensor, real: Tensor, count: int, side: float) -> ViewBins:
    """Up to `count` azimuth bins a class, for objects (N,) with boxes of `sizes` (N, 2). Each has side² cells.

    A bin takes its shape from the objects that are `real` (N,), if it has enough of them.
    """
    aspects = (sizes[:, 0] / sizes[:, 1]).log().clamp(-LONGEST, LONGEST)
    rows = [
        (label, *found)
        for label in labels.unique().tolist()
        for found in _bins_of_class(*(values[labels == label] for values in (azimuths, aspects, real)), count=count)
    ]
    owners, centres, shapes = torch.tensor(rows).unbind(1)
    return ViewBins(owners.long(), centres, side * (torch.stack([shapes, -shapes], 1) / 2).exp())


def _bins_of_class(azimuths: Tensor, aspects: Tensor, real: Tensor, *, count: int) -> list[tuple[float, float]]:
    """Each bin's azimuth and log aspect ratio."""
    nearest = (azimuths * count / 360).round() % count
    own = [nearest == number for number in range(count)]
    members = [aspects[mask & real if (mask & real).sum() >= FEWEST else mask] for mask in own]
    fewest = FEWEST if azimuths.isnan().any() else min(FEWEST, max(map(len, members)))
    bins = [(360 * n / count, float(group.median())) for n, group in enumerate(members) if len(group) >= fewest]
    if bins:
        misfits = (aspects[:, None] - aspects.new_tensor(bins)[:, 1]).abs().amin(1) > ODD
        aspects = aspects[azimuths.isnan() & misfits]
    groups = min(max(len(aspects) // ODD_GROUP, not bins), ODD_GROUPS)
    shaped = aspects.sort().values.tensor_split(int(groups)) if groups else ()
    return bins + [(math.nan, float(group.median())) for group in shaped]


def open_bins(labels: Tensor, azimuths: Tensor, label: Tensor, azimuth: Tensor, slack: float) -> Tensor:
    """(..., K) which bins an object may train: its class's nearest, and others within `slack` degrees.

    `label` and `azimuth` are scalars or (..., 1). All of its class's are open to an object whose azimuth is NaN.
    """
    gaps = angle_gap(azimuths, azimuth).abs().nan_to_num(360).where(labels == label, torch.inf)
    return gaps <= gaps.amin(-1, keepdim=True).clamp(min=slack) + 0.5
