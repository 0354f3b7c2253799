"""A batch of rendered images on its way to JPEG files."""

import torch
from PIL import Image
from torch import Tensor

from mvdet.pipelines.synthesis.streams import copy_to_host

USE_NVJPEG = False
"""Whether CUDA images are encoded on the device. nvJPEG takes one image at a time, with two synchronisations each and
no chroma subsampling, while Pillow encodes on all of the writer threads without the GIL."""


def quantize_images(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float `images` in 0..1 to integers of `dtype` in 0..255."""
    return images.new_full((), 0.5).add(images, alpha=255).to(dtype)


def download_images(images: Tensor, quality: int) -> list[Image.Image] | list[bytes]:
    """Copy float `images` (B, 3, H, W) to the host: as JPEG files of `quality`, or as images for Pillow to encode."""
    return encode_on_device(images, quality) if USE_NVJPEG and images.is_cuda else download_pixels(images)


def download_pixels(images: Tensor) -> list[Image.Image]:
    """Pack `images` (B, 3, H, W) into Pillow's own 32-bit pixel layout, which it reads without a copy."""
    red, green, blue = quantize_images(images, torch.int32).unbind(1)
    pixels = copy_to_host(red.add(green, alpha=1 << 8).add_(blue, alpha=1 << 16).contiguous()).numpy()
    size = images.shape[3], images.shape[2]
    return [Image.frombuffer("RGBX", size, buffer, "raw", "RGBX", 0, 1) for buffer in pixels]


def encode_on_device(images: Tensor, quality: int) -> list[bytes]:
    """Encode `images` (B, 3, H, W) with torchvision, which uses nvJPEG on CUDA."""
    from torchvision.io import encode_jpeg  # slow to import

    # The encoder has a stream of its own, and some releases order it with neither its inputs nor its outputs.
    pixels = quantize_images(images, torch.uint8).contiguous()
    if pixels.is_cuda:
        torch.cuda.current_stream(pixels.device).synchronize()
    files = encode_jpeg(list(pixels), quality)
    if pixels.is_cuda:
        torch.cuda.synchronize(pixels.device)
    return [file.numpy().tobytes() for file in copy_to_host(torch.cat(files)).split([len(file) for file in files])]
