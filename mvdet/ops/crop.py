"""Bilinear crops of a stack of byte images."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.utils.compilation import compile_on_cuda
from mvdet.utils.device import copy_to_device


def resize_crops(images: Tensor, crops: Tensor, size: tuple[int, int]) -> Tensor:
    """Crops (B, 3, H, W) in 0..1, resized without antialiasing.

    Args:
        images: (N, 3, S, S) uint8.
        crops: (B, 6) int64 on the host: the image's index, left, top, right, bottom, and 1 to mirror the crop.
        size: H and W.
    """
    if images.is_cpu:
        return _resize_bytes(images, crops, size)
    return _gather_crops(images.flatten(), images.shape[-1], copy_to_device(crops, images.device), size)


def _resize_bytes(images: Tensor, crops: Tensor, size: tuple[int, int]) -> Tensor:
    """torch's CPU kernel for bytes takes one crop at a time, and is many times faster there than `_gather_crops`."""
    results = torch.empty(len(crops), 3, *size, device=images.device)
    for result, (index, left, top, right, bottom, is_mirrored) in zip(results, crops.tolist(), strict=True):
        crop = images[index, None, :, top:bottom, left:right]
        result.copy_(interpolate(crop.flip(-1) if is_mirrored else crop, size, mode="bilinear")[0]).mul_(1 / 255)
    return results


@compile_on_cuda(lambda values, image_size, crops, size: len(crops) * 3 * size[0] * size[1])
def _gather_crops(values: Tensor, image_size: int, crops: Tensor, size: tuple[int, int]) -> Tensor:
    """`resize_crops` of the flattened images `values`, in a fixed number of ops."""
    index, left, top, right, bottom, is_mirrored = crops[..., None, None, None].unbind(1)
    column = torch.arange(size[1], device=values.device)
    column = column.where(is_mirrored == 0, size[1] - 1 - column)
    row = torch.arange(size[0], device=values.device)[:, None]
    first_column, second_column, column_weight = _locate_samples((column + 0.5) / size[1], left, right)
    first_row, second_row, row_weight = _locate_samples((row + 0.5) / size[0], top, bottom)
    plane_start = (3 * index + torch.arange(3, device=values.device)[:, None, None]) * image_size
    upper, lower = (
        values[start + first_column].float().lerp(values[start + second_column].float(), column_weight)
        for start in ((plane_start + first_row) * image_size, (plane_start + second_row) * image_size)
    )
    return upper.lerp(lower, row_weight) / 255


def _locate_samples(fraction: Tensor, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two pixels around each `fraction` of the range from `start` to `stop`, and the second one's weight."""
    position = (fraction * (stop - start) - 0.5).clamp(min=0)
    first = start + position.long()
    return first, (first + 1).minimum(stop - 1), position.frac()
