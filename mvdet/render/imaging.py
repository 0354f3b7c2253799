"""Photometric augmentation: what a real camera does to an image."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.render.draws import Draws
from mvdet.utils.compilation import compile_on_cuda
from mvdet.utils.device import copy_to_device

CPU_CHUNK_ELEMENT_COUNT = 1 << 20
"""A CPU takes as many images at a time as its cache holds."""
MIN_BLUR_SIGMA = 0.3
BLUR_EXPONENT = 1.3
SATURATION_RANGE = (0.6, 1.25)
COLOUR_PROBABILITY = 0.96
GAMMA_RANGE = (0.75, 1.35)
GAIN_RANGE = (0.8, 1.15)
MAX_HAZE = 0.15
MAX_NOISE_STD = 0.02


def degrade(images: Tensor, blur: float, draws: Draws) -> Tensor:
    """`images` (B, 3, H, W) with random blur of up to `blur` pixels, tone, saturation and noise."""
    shape = (len(images), 1, 1, 1)
    radius = round(2 * blur)
    sigma = MIN_BLUR_SIGMA * max(blur / MIN_BLUR_SIGMA, 1) ** (draws.uniform(0, 1, *shape) ** BLUR_EXPONENT)
    taps = (torch.arange(-radius, radius + 1) / sigma).square().mul(-0.5).softmax(-1)
    saturation = draws.uniform(*SATURATION_RANGE, *shape) * draws.chance(COLOUR_PROBABILITY, *shape)
    gamma = draws.log_uniform(*GAMMA_RANGE, *shape)
    gain = draws.uniform(*GAIN_RANGE, *shape)
    haze = draws.uniform(0, 1, *shape) ** 3 * MAX_HAZE
    # One noise image serves the batch: sampling one for each image would take longer than rendering it.
    noise = draws.normal(1, *images.shape[1:])
    noise_std = MAX_NOISE_STD * draws.uniform(0, 1, *shape) ** 2
    parameters = torch.cat([1 - saturation, gamma / math.log(2), gain - haze, haze, noise_std], 1)
    taps, parameters, noise = (copy_to_device(x, images.device).to(images.dtype) for x in (taps, parameters, noise))

    results = torch.empty_like(images)
    chunk_size = max(1, CPU_CHUNK_ELEMENT_COUNT // noise.numel() if images.is_cpu else len(images))
    for result, *arguments in zip(*(x.split(chunk_size) for x in (results, images, taps, parameters)), strict=True):
        torch.clamp(_apply_camera_model(*arguments, noise), 0, 1, out=result)  # type: ignore[call-arg]
    return results


@compile_on_cuda(lambda images, *_: images.numel())
def _apply_camera_model(images: Tensor, taps: Tensor, parameters: Tensor, noise: Tensor) -> Tensor:
    desaturation, exponent, contrast, black_level, noise_std = parameters.split(1, 1)
    images = _blur_images(images, taps)
    images.lerp_(images.mean(1, keepdim=True), desaturation).clamp_(1e-4, 1)
    return images.log_().mul_(exponent).exp2_().mul_(contrast).add_(black_level).addcmul_(noise, noise_std)


def _blur_images(images: Tensor, taps: Tensor) -> Tensor:
    """`images` (B, C, H, W), each under its own separable filter `taps` (B, 1, 1, K).

    For so few taps, a sum of shifted images is twice as fast as kornia's convolution.
    """
    first, *others = taps.split(1, -1)
    padded = pad(images, (len(others) // 2,) * 4, mode="reflect")
    for axis in (2, 3):
        total = padded.narrow(axis, 0, images.shape[axis]) * first
        for shift, weight in enumerate(others, 1):
            total.addcmul_(padded.narrow(axis, shift, images.shape[axis]), weight)
        padded = total
    return padded
