"""SURF's Fast-Hessian detector (Bay, Tuytelaars and Van Gool, 2006): blobs found by box filters."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.features.keypoints import compute_peak_offsets

WHITE = 4095
"""Grey levels are whole numbers up to this."""
MAX_OCTAVES = 6
"""The filters of a further octave could overflow 32 bits."""


class Blobs(NamedTuple):
    """The K blobs of a batch of pictures, in one list."""

    picture: Tensor
    """(K,) index in the batch"""
    position: Tensor
    """(K, 2) pixels"""
    size: Tensor
    """(K,) the box filter's width in pixels"""
    strength: Tensor
    """(K,) the determinant of the Hessian"""

    def take(self, indices: Tensor | slice) -> "Blobs":
        return Blobs(*(values[indices] for values in self))


def integral_image(images: Tensor) -> Tensor:
    """Sums (B, H + 1, W + 1) of the grey levels above and left of each pixel corner of pictures (B, 3, H, W).

    They are int32 and wrap round on a large photo. The wraps cancel in a box's sum, which stays exact at any size
    of photo, whereas float32 sums would lose whole grey levels.
    """
    red, green, blue = images.float().unbind(1)
    grey = (red * (0.299 * WHITE)).add_(green, alpha=0.587 * WHITE).add_(blue, alpha=0.114 * WHITE).round_()
    return pad(grey.int(), (1, 0, 1, 0)).cumsum_(2).cumsum_(1)


def find_blobs(integral: Tensor, octaves: int, threshold: float, mask: Tensor | None = None) -> Blobs:
    """Maxima over position and scale that exceed `threshold` and lie on the bool mask (B, H, W), if there is one.

    The first octave samples every pixel, with filters 9 to 27 wide; each further one doubles the step.
    """
    spans = [(0, integral.shape[1] - 1), (0, integral.shape[2] - 1)] if mask is None else _spans(mask)
    nothing = integral.new_empty(0, dtype=torch.float32)
    found = [Blobs(nothing.long(), nothing.view(0, 2), nothing, nothing)]
    for step in (2**octave for octave in range(octaves)):
        rows, columns = (_samples(span, size - 1, step) for span, size in zip(spans, integral.shape[1:], strict=True))
        if min(len(rows), len(columns)) >= 3:
            picture, (layer, row, column), strength = _maxima(_responses(integral, rows, columns), threshold)
            position = torch.stack([column * step + columns.start, row * step + rows.start], -1) + 0.5
            found.append(Blobs(picture, position, 3 * (2 * step * (layer + 1) + 1), strength))
    blobs = Blobs(*map(torch.cat, zip(*found, strict=True)))
    if mask is None:
        return blobs
    x, y = blobs.position.long().unbind(-1)
    return blobs.take(mask[blobs.picture, y, x].nonzero()[:, 0])


def _spans(mask: Tensor) -> list[tuple[int, int]]:
    """The rows and the columns, as (start, stop), that hold all of the masks (B, H, W)."""
    union = mask.view(torch.uint8).amax(0)
    used = [union.amax(axis).nonzero()[:, 0].tolist() for axis in (1, 0)]
    return [(lines[0], lines[-1] + 1) if lines else (0, 0) for lines in used]


def _samples(span: tuple[int, int], length: int, step: int) -> range:
    """The multiples of `step` near enough to a span to matter, at which the octave's widest filter fits the picture."""
    reach = 12 * step + 1
    start, stop = max(span[0] - 2 * step, reach), min(span[1] + 2 * step, length - reach)
    return range(start + -start % step, stop, step)


def _responses(integral: Tensor, rows: range, columns: range) -> Tensor:
    """The Hessian's determinant (4, B, rows, columns) for an octave's four filters, on grey levels of 0..1."""
    step = rows.step
    # Columns are dealt into `step` phases, so that every filter reads adjacent values, which the CPU vectorises.
    margin = 12 * step + 1
    table = integral[:, rows[0] - margin : rows[-1] + margin + 2, columns[0] - margin : columns[-1] + margin + 2]
    if step > 1:
        table = pad(table, (0, -table.shape[2] % step)).unflatten(2, (-1, step)).mT.contiguous()
    else:
        table = table[:, :, None]

    def below(offset: int) -> Tensor:
        return table[:, margin + offset : margin + offset + (len(rows) - 1) * step + 1 : step]

    def beside(sums: Tensor, offset: int) -> Tensor:
        start, phase = divmod(margin + offset, step)
        return sums[:, :, phase, start : start + len(columns)]

    responses = integral.new_empty(4, len(integral), len(rows), len(columns), dtype=torch.float32)
    for layer, response in enumerate(responses):
        lobe = 2 * step * (layer + 1) + 1
        inner, outer = lobe // 2, 3 * lobe // 2
        # Each filter is separable: first its profile down the rows, then its profile along them.
        sums = below(lobe) - below(1 - lobe)
        xx = (beside(sums, outer + 1) - beside(sums, -outer)).sub_(
            beside(sums, inner + 1) - beside(sums, -inner), alpha=3
        )
        sums = (below(outer + 1) - below(-outer)).sub_(below(inner + 1) - below(-inner), alpha=3)
        yy = beside(sums, lobe) - beside(sums, 1 - lobe)
        sums = (below(lobe + 1) - below(1)).sub_(below(0)).add_(below(-lobe))
        xy = (beside(sums, lobe + 1) - beside(sums, 1)).sub_(beside(sums, 0)).add_(beside(sums, -lobe)).float()
        # 0.9 on xy makes up for boxes standing in for Gaussian derivatives.
        response.copy_(xx).mul_(yy.float()).addcmul_(xy, xy, value=-(0.9**2)).mul_((WHITE * 9 * lobe**2) ** -2)
    return responses


def _maxima(responses: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Picture (K,), interpolated layer, row and column (3, K), and value (K,) of the 3 × 3 × 3 maxima."""
    _, pictures, height, width = responses.shape
    # Only the two inner layers can hold one, so the outer two are read only where those peak.
    inner = torch.maximum(responses[1], responses[2])
    around = torch.maximum(inner[:, :-2], inner[:, 2:]).clamp_(min=inner[:, 1:-1])
    around = torch.maximum(around[..., :-2], around[..., 2:]).clamp_(min=around[..., 1:-1]).clamp_(min=threshold)
    picture, row, column = (inner[:, 1:-1, 1:-1] >= around).nonzero().T
    row, column = row + 1, column + 1

    flat, layer_stride = responses.view(-1), pictures * height * width
    index = (picture * height + row) * width + column + layer_stride
    upper = (flat[index + layer_stride] > flat[index]).long()
    shift = torch.arange(-1, 2, device=flat.device)
    offsets = (shift[:, None, None] * layer_stride + shift[:, None] * width + shift).view(27, 1)
    cube = flat.index_select(0, (offsets + (index + upper * layer_stride)).view(-1)).view(27, -1)
    # Of equal neighbours, which plain renderings are full of, the first wins.
    is_peak = (cube[13] > cube[:13].amax(0)) & (cube[13] >= cube[14:].amax(0))
    offset = compute_peak_offsets(cube.unflatten(0, (3, 3, 3)))
    keep = (is_peak & (offset.abs().amax(0) < 1)).nonzero()[:, 0]
    return picture[keep], (torch.stack([upper + 1, row, column]) + offset)[:, keep], cube[13, keep]
