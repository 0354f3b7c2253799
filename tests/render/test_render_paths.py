"""The fused kernels against the tensor code, and the ways in which work is divided."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mvdet.io.meshes import load_mesh
from mvdet.render import renderer
from mvdet.render.fused import launch
from mvdet.render.rasterization import tensor_rasterizer
from mvdet.render.renderer import render
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.shapes.solids import centred
from tests.render.cases import assert_agree, make_arguments, make_triangle_soup


@pytest.fixture
def mixed():
    return make_arguments(
        [make_triangle_soup(0), make_shape("car", 0), make_shape("chair", 1), make_shape("clutter", 2)]
    )


@given(seed=st.integers(0, 1000), distance=st.sampled_from([0.0, 0.2, 1.0, 3.0]))
def test_the_kernel_matches_the_tensor_code(seed, distance):
    torch.manual_seed(seed)
    arguments = make_arguments([make_triangle_soup(seed)], distance)
    assert_agree(render(*arguments, samples=1), render(*arguments, samples=1, backend="tensor"))


def test_they_match_with_several_samples(mixed):
    # The kernel shades a face once in a pixel, and the tensor code at each sample.
    assert_agree(render(*mixed), render(*mixed, backend="tensor"), share=0.02, colour=0.05)


def test_they_match_on_real_models(benchmark_data):
    paths = [min((benchmark_data / "cad" / name).glob("*.glb")) for name in ("car", "bicycle")]
    arguments = make_arguments([centred(load_mesh(path)) for path in paths])
    assert_agree(render(*arguments, samples=1), render(*arguments, samples=1, backend="tensor"), share=0.01)


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_the_tensor_rasteriser_matches_the_kernel_s(mixed, samples):
    mixed[6].ambient.requires_grad_()
    kernel = render(*mixed, samples=samples)
    assert kernel.colour.requires_grad
    assert_agree(kernel, render(*mixed, samples=samples, backend="tensor"))


@pytest.mark.parametrize("backend", ["auto", "tensor"])
def test_dividing_the_work_changes_nothing(mixed, monkeypatch, backend):
    whole = render(*mixed, backend=backend)
    monkeypatch.setattr(launch, "BAND_SAMPLES", 2500)
    monkeypatch.setattr(renderer, "CPU_CHUNK_SAMPLE_COUNT", 50000)
    monkeypatch.setattr(tensor_rasterizer, "MAX_CHUNK_SAMPLE_COUNT", 5000)
    monkeypatch.setattr(tensor_rasterizer, "MAX_CHUNK_FACE_COUNT", 1000)
    assert_agree(whole, render(*mixed, backend=backend))


def test_threads_change_nothing_and_torch_keeps_its_own(mixed):
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = render(*mixed)
        torch.set_num_threads(3)
        together = render(*mixed)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(vars(alone), vars(together))


def test_the_tensor_code_makes_its_tensors_on_the_bank_s_device(mixed):
    """With another default device, as on a GPU, a tensor made without naming the device cannot mix with the rest."""
    mixed[3].requires_grad_()
    expected = render(*mixed, backend="tensor")
    with torch.device("meta"):
        out = render(*mixed, backend="tensor")
        assert render(*mixed[:6], backend="tensor").colour.device.type == "cpu"
    torch.testing.assert_close(vars(out), vars(expected))
