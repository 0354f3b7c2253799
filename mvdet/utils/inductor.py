"""Inductor, set up for shaders: pointwise code of thousands of ops, with reductions only in its gradients.

Its defaults suit neural networks. They split a shader into kernels that exchange dozens of values for each pixel, save
more for the backward pass, and give a thread up to 32 pixels, whose registers spill.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.triton import FixedTritonConfig
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.virtualized import V

OPTIONS: dict[str, Any] = {
    "assert_indirect_indexing": False,
    "max_fusion_size": 1024,
    "split_reductions": False,
    "triton.max_tiles": 1,
    "triton.persistent_reductions": False,
}
MIN_LARGE_KERNEL_OP_COUNT = 100
POINTWISE_CONFIG = {"XBLOCK": 256, "num_warps": 4}
REDUCTION_CONFIG = {"XBLOCK": 1, "R0_BLOCK": 32, "num_warps": 1}
"""One warp sums a row, so that no barrier is needed."""


class _ShaderChoices(InductorChoices):
    """Launches a large kernel with one or two elements to a thread, which also spares its autotuning."""

    def triton_kernel_kwargs(self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: Any) -> dict[str, Any]:
        if features.op_counts().total() < MIN_LARGE_KERNEL_OP_COUNT:
            return kernel_kwargs
        config = REDUCTION_CONFIG if features.is_reduction() else POINTWISE_CONFIG
        return kernel_kwargs | {"fixed_config": FixedTritonConfig(dict(config))}


def compile_shader_graph(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """A `torch.compile` backend. The backward pass recomputes everything from the inputs."""
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        return compile_fx(graph, example_inputs, _compile_pass, OPTIONS)  # type: ignore[return-value]


def _compile_pass(*args: Any, **kwargs: Any) -> Any:
    with V.set_choices_handler(_ShaderChoices()):
        return compile_fx_inner(*args, **kwargs)
