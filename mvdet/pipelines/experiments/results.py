"""A study's figures: ROC curves, and its table."""

import csv
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor

Row = dict[str, Any]


def roc_areas(objects: Tensor, backgrounds: Tensor) -> Tensor:
    """(K,) the chance that an object's response (N, K) beats a background's (M, K), with ties as a half."""
    return ((objects[:, None] - backgrounds).sign().mean((0, 1)) + 1) / 2


def roc_curve(objects: Tensor, backgrounds: Tensor, rates: Tensor) -> Tensor:
    """The share (R,) of objects (N,) that are found at each of the `rates` (R,) of false alarms on backgrounds (M,)."""
    cuts = torch.cat([backgrounds.sort(descending=True).values, backgrounds.new_tensor([-torch.inf])])
    return (objects > cuts[(rates * len(backgrounds)).long(), None]).float().mean(1)


def summary(name: str, values: Sequence[float]) -> Row:
    """The mean of repeated measurements, their standard deviation and their number."""
    return {name: round(fmean(values), 3), "sd": round(pstdev(values), 3), "runs": len(values)}


def write_table(rows: Sequence[Row], path: Path) -> None:
    """Saves the rows as CSV, and prints them."""
    lines = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(lines)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
