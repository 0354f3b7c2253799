"""Batch sizes and compilation for jobs that generate training images."""

from contextlib import AbstractContextManager

import torch

from mvdet.render.layout import SceneSettings
from mvdet.utils.compilation import set_compilation
from mvdet.utils.device import get_total_memory

CPU_BATCH_PIXEL_COUNT = 410_000
MAX_BATCH_PIXEL_COUNT = 256 * 224 * 224
BYTES_PER_PIXEL = 400
"""The peak memory of scene generation and the backbone."""
MEMORY_FRACTION = 0.2
MIN_COMPILED_PIXEL_COUNT = 300_000_000
"""Smaller jobs finish eagerly in less time than compilation takes."""


def choose_batch_size(settings: SceneSettings, device: torch.device) -> int:
    """How many images of the size in `settings` are generated and encoded at once on `device`."""
    pixel_count = CPU_BATCH_PIXEL_COUNT
    if device.type == "cuda":
        pixel_count = min(int(MEMORY_FRACTION * get_total_memory(device) / BYTES_PER_PIXEL), MAX_BATCH_PIXEL_COUNT)
    return max(pixel_count // (settings.height * settings.width), 1)


def set_job_compilation(image_count: int, settings: SceneSettings) -> AbstractContextManager[None]:
    """A context that compiles from the first call if `image_count` images repay that, and otherwise never."""
    return set_compilation(image_count * settings.height * settings.width >= MIN_COMPILED_PIXEL_COUNT)
