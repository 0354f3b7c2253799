"""Which floating-point type the networks run in."""

import os

import torch

ONEDNN_ISAS_WITHOUT_BFLOAT16 = {"SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI"}


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively, which is about four times faster; else float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and _supports_cpu_bfloat16()
    return torch.bfloat16 if native else torch.float32


def fast_autocast(device: torch.device) -> torch.autocast:
    """A context that runs layers in `fast_dtype`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)


def _supports_cpu_bfloat16() -> bool:
    """Whether the CPU has AVX-512 BF16, and neither ATEN_CPU_CAPABILITY nor ONEDNN_MAX_CPU_ISA disables it."""
    return (
        torch.cpu.get_capabilities().get("avx512_bf16", False)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() not in ONEDNN_ISAS_WITHOUT_BFLOAT16
    )
