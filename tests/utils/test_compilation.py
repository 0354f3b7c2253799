"""When `compile_on_cuda` compiles."""

import pytest
import torch

from mvdet.utils import compilation
from mvdet.utils.compilation import compile_on_cuda, set_compilation


@pytest.fixture
def report_mode(monkeypatch):
    """A decorated function that also returns whether it ran compiled."""
    monkeypatch.setattr(compilation, "LARGE_CALL_ELEMENT_COUNT", 100)
    monkeypatch.setattr(compilation, "SMALL_CALL_COMPILE_THRESHOLD", 4)
    torch.compiler.reset()

    @compile_on_cuda(lambda images, table: images.numel())
    def function(images, table):
        return images + table[0], torch.compiler.is_compiling()

    return function


@pytest.mark.parametrize(
    ("enabled", "image_size", "expected"),
    [
        pytest.param(None, 10, [False, True, True, True], id="large_calls"),
        pytest.param(None, 2, [False, False, False, True], id="small_calls"),
        pytest.param(True, 2, [True] * 4, id="always"),
        pytest.param(False, 10, [False] * 4, id="never"),
    ],
)
def test_compilation_starts_at_the_threshold(report_mode, enabled, image_size, expected):
    with set_compilation(enabled, "eager"):
        assert [report_mode(torch.zeros(image_size, image_size), torch.ones(3))[1] for _ in expected] == expected


def test_one_graph_serves_tables_of_any_length(report_mode):
    graphs = []
    with set_compilation(True, lambda graph, _: graphs.append(graph) or graph.forward):
        assert all(report_mode(torch.zeros(2, 2), torch.ones(length))[1] for length in (3, 5, 8))
    assert len(graphs) == 1


def test_a_compiler_error_falls_back_to_eager_code_with_one_warning(report_mode, monkeypatch, caplog):
    def fail_compilation(graph, example_inputs):
        raise RuntimeError("ptxas failed")

    monkeypatch.setattr(compilation, "supports_triton", lambda device: True)
    monkeypatch.setattr("mvdet.utils.inductor.compile_shader_graph", fail_compilation)
    with set_compilation(True):
        results = [report_mode(torch.zeros(2, 2), torch.ones(3)) for _ in range(2)]
    assert all(images.eq(1).all() and not is_compiled for images, is_compiled in results)
    assert caplog.text.count("Cannot compile") == 1
