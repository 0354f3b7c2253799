"""How many images the classical features and detectors process at once."""

import torch

from mvdet.utils.device import get_total_memory

MEMORY_FRACTION = 0.25
MAX_BATCH_BYTES = 16 << 30
"""A larger batch is no faster, and its tensors would exceed the 32-bit indices of some CUDA kernels."""


def get_batch_size(device: torch.device, item_bytes: int, cpu_batch_size: int = 1) -> int:
    """The number of items in a batch on `device`, which is at least 1.

    Args:
        device: A CUDA device takes as many items as fit in `MEMORY_FRACTION` of its memory.
        item_bytes: The peak working memory of one item.
        cpu_batch_size: The batch size on other devices. A CPU is fastest when the batch stays in its cache.
    """
    if device.type != "cuda":
        return max(cpu_batch_size, 1)
    budget = min(int(MEMORY_FRACTION * get_total_memory(device)), MAX_BATCH_BYTES)
    return max(budget // max(item_bytes, 1), 1)
