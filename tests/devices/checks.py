"""Checks of the CUDA code paths that need no GPU."""

import os
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mvdet.utils.compilation import set_compilation


class OpCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[str(op)] += 1
        return op(*args, **(kwargs or {}))


def count_ops(call):
    """How often `call` dispatches each tensor op. The counts grow with the batch if Python loops over it."""
    with OpCounter() as counter:
        call()
    return counter.counts


def run_full_graph(call):
    """The result of `call`, with each function under `compile_on_cuda` traced by `torch.compile(fullgraph=True)`."""
    graph_count = 0

    def count_graphs(graph, example_inputs):
        nonlocal graph_count
        graph_count += 1
        return graph.forward

    torch.compiler.reset()
    with set_compilation(True, count_graphs):
        result = call()
    assert graph_count, "nothing was compiled"
    return result


def generate_triton_source(call, monkeypatch):
    """The modules that Inductor generates for the compiled functions of `call`, with Triton as the CPU's backend.

    Nothing is built or launched: each graph then runs eagerly.
    """
    from functorch.compile import make_boxed_func
    from torch._inductor.graph import GraphLowering

    from mvdet.utils import inductor

    sources = []

    def stop_after_codegen(lowering):
        sources.append(lowering.codegen()[0].value)
        raise StopIteration

    def compile_pass(graph, example_inputs, compile_fx_inner=inductor.compile_fx_inner, **options):
        eager_graph = torch.fx.GraphModule(graph, deepcopy(graph.graph))
        with pytest.raises(Exception, match="StopIteration"):
            compile_fx_inner(graph, example_inputs, **options)
        return make_boxed_func(eager_graph.forward)

    monkeypatch.setattr(GraphLowering, "compile_to_module", stop_after_codegen)
    monkeypatch.setattr(inductor, "compile_fx_inner", compile_pass)
    monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", str)
    options = {"cpu_backend": "triton", "compile_threads": 1, "fx_graph_cache": False}
    torch.compiler.reset()
    with set_compilation(True, inductor.compile_shader_graph), torch._inductor.config.patch(options):
        call()
    return sources


def run_without_interpreter(function):
    """Call a test module's top-level `function` in a new process, in which Triton compiles its kernels."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    code = f"import runpy; runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}]()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment, check=True)


def compile_kernel(kernel, signature, constants, **options):
    """Build a Triton `kernel` for sm_80 and sm_90. `signature` maps its other parameters to types, such as *fp32."""
    import triton
    from triton.backends.compiler import GPUTarget

    types = {name: "constexpr" if name in constants else signature[name] for name in kernel.arg_names}
    for capability in (80, 90):
        source = triton.compiler.ASTSource(kernel, types, constants)
        assert triton.compile(source, GPUTarget("cuda", capability, 32), options).asm["cubin"]
