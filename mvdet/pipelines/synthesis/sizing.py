"""The batch size, and whether to compile, for a device and a job."""

import torch

from mvdet.pipelines.synthesis.settings import SCENES, SynthSettings
from mvdet.render.layout import GROUP, SceneSettings
from mvdet.utils.device import get_total_memory

CPU_BATCH_SIZE = 4
MAX_BATCH_SIZE = 256
MAX_BATCH_PIXEL_COUNT = 64 * 640 * 480
BYTES_PER_PIXEL = 400
BYTES_PER_SLOT_PIXEL = 4
MEMORY_FRACTION = 0.4
MIN_COMPILED_PIXEL_COUNT = 3000 * 640 * 480
"""Rendering this many pixels repays the time that cached kernels take to load."""


def choose_batch_size(settings: SynthSettings, device: torch.device) -> int:
    """`settings.batch` if it is given, else the default for `device`.

    On CUDA that is a power of two, so that few shapes are compiled. It depends on the total memory and not on the free
    memory, so that shards and resumed runs agree.
    """
    if settings.batch is not None:
        return settings.batch
    if device.type != "cuda":
        return CPU_BATCH_SIZE
    scene = settings.scene
    bytes_per_pixel = BYTES_PER_PIXEL + BYTES_PER_SLOT_PIXEL * GROUP * scene.groups
    max_pixel_count = min(int(MEMORY_FRACTION * get_total_memory(device) / bytes_per_pixel), MAX_BATCH_PIXEL_COUNT)
    limit = min(max_pixel_count // (scene.width * scene.height), MAX_BATCH_SIZE, 2 * (settings.count or SCENES) - 1)
    return 1 << (max(limit, 1).bit_length() - 1)


def should_compile(scene_count: int, scene: SceneSettings) -> bool:
    """Whether `scene_count` scenes of the size in `scene` repay compilation."""
    return scene_count * scene.width * scene.height >= MIN_COMPILED_PIXEL_COUNT
