"""Replay a function's kernels as one CUDA graph."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from mvdet.utils.device import copy_to_device

WARMUP_CALL_COUNT = 2
"""Eager calls before the capture. They create the optimiser's state and the cuBLAS and cuDNN workspaces."""


class GraphedFunction[R]:
    """Calls `function` with copies of its arguments in static buffers on `device`, as a CUDA graph after warm-up.

    Each call has the effect of exactly one call of `function`: the warm-up calls are real, and a capture executes no
    kernel. On other devices than CUDA, every call is eager.

    Args:
        function: Takes tensors of fixed shapes. It must make no host sync and no host-to-device copy, and must update
            its state in place. The tensors that it returns are overwritten by the next call.
        device: Where `function` runs. The arguments of a call may be on the CPU.
    """

    def __init__(self, function: Callable[..., R], device: torch.device) -> None:
        self.function = function
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._buffers: list[Tensor] = []
        self._call_count = 0

    def __call__(self, *arguments: Tensor) -> R:
        if not self._buffers:
            self._buffers = [torch.empty_like(argument, device=self.device) for argument in arguments]
        for buffer, argument in zip(self._buffers, arguments, strict=True):
            buffer.copy_(copy_to_device(argument, self.device))
        if self._stream is None:
            return self.function(*self._buffers)
        self._call_count += 1
        if self._call_count <= WARMUP_CALL_COUNT:
            return self._warm_up(self._stream)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self.function(*self._buffers)
        self._graph.replay()
        return self._result

    def _warm_up(self, capture_stream: torch.cuda.Stream) -> R:
        """Run eagerly on the stream of the capture, since workspaces belong to a stream."""
        current_stream = torch.cuda.current_stream(self.device)
        capture_stream.wait_stream(current_stream)
        with torch.cuda.stream(capture_stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")
            result = self.function(*self._buffers)
        current_stream.wait_stream(capture_stream)
        return result
