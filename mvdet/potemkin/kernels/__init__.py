"""Triton kernels for the Potemkin warps, forward and backward. Only the submodules import Triton.

Each photo has its own tile and image sizes. These kernels take them as arguments, so they are built once;
`torch.compile` would build again for each photo.
"""

import torch
from torch import Tensor

from mvdet.utils.device import supports_triton


def supports_kernels(*tensors: Tensor) -> bool:
    """Whether all of `tensors` are float32, on a device that runs Triton."""
    return all(tensor.dtype == torch.float32 and supports_triton(tensor.device) for tensor in tensors)
