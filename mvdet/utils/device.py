"""Device capabilities and host-to-device copies."""

import logging
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)

MIN_TRITON_CAPABILITY = (7, 5)


@cache
def supports_triton(device: torch.device) -> bool:
    """Whether Triton kernels, and so `torch.compile`, can run on `device`."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < MIN_TRITON_CAPABILITY:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # Builds Triton's launcher, which needs a C compiler and Python's headers.
    except Exception as error:
        log.warning("Triton is unavailable (%s), so the GPU runs eager tensor code, which is slower", error)
        return False
    return True


def get_total_memory(device: torch.device) -> int:
    """The memory of the CUDA `device`, in bytes."""
    return torch.cuda.get_device_properties(device).total_memory


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without the stream synchronisation of a copy from pageable host memory."""
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
