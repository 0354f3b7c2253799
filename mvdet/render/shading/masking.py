"""Evaluation of pointwise code over the samples of a z-buffer."""

from collections.abc import Callable

import torch
from torch import Tensor

from mvdet.render.shading.tables import ShaderTables
from mvdet.render.shading.vectors import Vector


def count_samples(tables: ShaderTables, keys: Tensor, *_: object) -> int:
    """The work of a shader stage. A bank without faces has none, and no face for an empty sample to read."""
    return keys.numel() if len(tables.faces) else 0


def build_sample_grid(keys: Tensor, offsets: Vector) -> Vector:
    """The view, x and y of the samples of `keys` (layers, B, S, H, W), at `offsets` (x, y) within their pixels."""
    _, view_count, _, height, width = keys.shape
    view = torch.arange(view_count, dtype=torch.int32, device=keys.device).view(-1, 1, 1, 1)
    x = torch.arange(width, device=keys.device) + offsets[0]
    y = torch.arange(height, device=keys.device)[:, None] + offsets[1]
    # With a view index for each row, the gradient of a view's parameters is summed row by row, all over the GPU.
    return [view.expand(-1, -1, height, -1), x, y]


def uses_static_shapes() -> bool:
    """Compiled code computes every element. Eager code is bound by memory traffic, so it skips the masked ones."""
    return torch.compiler.is_compiling()


def evaluate_masked(function: Callable[..., Vector], mask: Tensor, *arguments: Tensor) -> Vector:
    """The results of the pointwise `function` where `mask` is set, and 0 elsewhere, each in the shape of `mask`.

    `arguments` broadcast to that shape. Outside the mask, `function` must stay finite and index in bounds.
    """
    if uses_static_shapes():
        return [result.where(mask, 0) for result in function(*arguments)]
    indices = mask.nonzero(as_tuple=True)
    results = function(*(argument.expand(mask.shape)[indices] for argument in arguments))
    return [result.new_zeros(mask.shape).index_put_(indices, result) for result in results]
