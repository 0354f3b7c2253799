"""The Triton warps against the tensor code. Without a GPU, they run in Triton's interpreter."""

import copy
from dataclasses import fields, is_dataclass, replace

import pytest
import torch
from torch.nn.functional import pad

from mvdet.potemkin import blended, kernels
from mvdet.potemkin.blended import BlendedModel
from mvdet.potemkin.examples import Objects
from mvdet.potemkin.frames import CROP
from mvdet.potemkin.layered import LayeredModel, paint_layers
from mvdet.potemkin.layers import Layers
from tests.devices.checks import compile_kernel, count_ops, run_without_interpreter

pytest.importorskip("triton")

BINS = torch.tensor([(0.0, 20, 0), (45, 20, 0)])
PART_NAMES = ("left", "middle", "right")
SIZE = (21, 29)
"""Of the outputs. No sample may lie within rounding error of a texel centre, where the gradient is discontinuous."""


def move(value, device):
    if is_dataclass(value):
        return replace(value, **{field.name: move(getattr(value, field.name), device) for field in fields(value)})
    if isinstance(value, tuple):
        return tuple(move(item, device) for item in value)
    return value.to(device)


def enable_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "supports_triton", lambda device: True)


def assert_views_close(actual, expected):
    tolerance = 1 if expected.colour.dtype == torch.uint8 else 2e-4
    torch.testing.assert_close(actual.colour.cpu(), expected.colour, atol=tolerance, rtol=0)
    torch.testing.assert_close(actual.alpha.cpu(), expected.alpha, atol=tolerance, rtol=0)
    assert actual.parts.dtype == torch.int8
    assert (actual.parts.cpu() != expected.parts).sum() <= 1


def assert_gradients_close(actual, expected):
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert (actual_gradient.cpu() - expected_gradient).norm() < 2e-3 * expected_gradient.norm()


def compute_gradients(views, inputs):
    rgba = torch.cat([views.colour, views.alpha], 1)
    weights = torch.rand(rgba.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad(rgba, inputs, weights.to(rgba.device), retain_graph=True)


def make_model(kind):
    """A model of two bins and three facades, with random transforms."""
    tensors = {
        "skeleton": torch.tensor([(-0.6, 0, 0.2), (0, 0.1, 0), (0.6, 0, -0.3)]),
        "transforms": 0.08 * torch.randn(2, 2, 3, 6),
        "shifts": 0.05 * torch.randn(2, 2, 3, 2),
        "anchors": torch.zeros(2, 3, 2),
        "extents": torch.eye(3).repeat(3, 1, 1),
        "facade_parts": torch.arange(3),
        "bins": BINS,
        "boxes": torch.tensor([(0, 0, 1, 0.8), (0.1, 0, 0.9, 0.8)]),
        "fitted": torch.ones(2, 2, dtype=torch.bool),
        "usable": torch.ones(2, 2, dtype=torch.bool),
        "exemplars": pad(torch.zeros(2, 8, 8, dtype=torch.int8), (2, 2, 2, 2), value=-1),
        "exemplar_bins": torch.arange(2),
    }
    if kind == "layered":
        return LayeredModel(tensors, "object", PART_NAMES, symmetric=True)
    axis = torch.linspace(-1.25, 1.25, CROP)
    disc = (1 - torch.hypot(axis, axis[:, None])).clamp(-0.2, 0.2)
    tensors |= {
        "windows": torch.rand(2, 3, 8, 8),
        "outlines": disc.repeat(2 if kind == "solid" else 0, 1, 1, 1),
        "likeness": torch.rand(2, 2),
        "carry": torch.rand(2, 2, 2),
    }
    return BlendedModel(tensors, "object", PART_NAMES, symmetric=True)


def make_objects():
    """Two objects. The second touches the image's border, where the padding mode matters."""
    parts = torch.full((2, 24, 32), -1, dtype=torch.int8)
    parts[0, 4:20, 4:28] = torch.arange(24) // 8
    parts[1, 6:, :21] = torch.arange(21) // 7
    return Objects(torch.rand(2, 3, 24, 32), parts >= 0, BINS + torch.tensor([3.0, 0, 10]), parts)


def make_arguments(view_count):
    """The views, index and flipped of `model(...)`."""
    index = (torch.arange(view_count) + 1) % 2
    return BINS.mean(0) + 8 * torch.randn(view_count, 3), index, torch.arange(view_count) == 1


@pytest.fixture(params=["layered", "solid", "non_solid"])
def model(request):
    return make_model(request.param)


def test_model_matches_tensor_code_forward_and_backward(model, device, monkeypatch):
    objects = make_objects()
    objects.pictures.requires_grad_()
    objects.views.requires_grad_()
    sources = model.prepare(objects)
    arguments = make_arguments(3)
    inputs = [objects.pictures, objects.views, arguments[0].requires_grad_()]
    # On the CPU, the blended tensor code omits the pixels outside the crops.
    monkeypatch.setattr(blended, "_window", lambda motion: (0, 0, SIZE[1], SIZE[0]))
    expected = model(sources, *arguments, SIZE)
    expected_gradients = compute_gradients(expected, [*inputs, *model.parameters()])
    assert 0.1 < expected.alpha.mean() < 0.9

    enable_kernels(monkeypatch)
    model = copy.deepcopy(model).to(device)
    arguments = move((sources, *arguments), device)
    actual = model(*arguments, SIZE)
    assert_views_close(actual, expected)
    assert_gradients_close(compute_gradients(actual, [*inputs, *model.parameters()]), expected_gradients)
    assert_views_close(model.draw(*arguments, SIZE), expected.quantise())


@pytest.mark.parametrize(("part_count", "has_tile_gradients"), [(3, True), (12, False)])
def test_paint_layers_matches_tensor_code(part_count, has_tile_gradients, device, monkeypatch):
    """The transmittance of 12 opaque layers underflows float32."""
    interiors = [torch.rand(2, 4, 6 + part % 3, 9 - part % 2) for part in range(part_count)]
    if not has_tile_gradients:
        for interior in interiors:
            interior[:, 3] = 1
    maps = torch.eye(3) + torch.randn(2, part_count, 3, 3) * torch.tensor([0.05, 0.05, 0.01])[:, None]
    maps[1, 0, 0, 2] = 100
    inputs = [tensor.requires_grad_() for tensor in [maps, *(interiors if has_tile_gradients else [])]]
    layers = Layers(tuple(pad(tile, (1, 1, 1, 1)) for tile in interiors), torch.zeros(2, part_count, 2))
    arguments = layers, torch.tensor([1, 1]), maps, torch.rand(2, part_count)
    expected = paint_layers(*arguments, (14, 15))

    enable_kernels(monkeypatch)
    actual = paint_layers(*move(arguments, device), (14, 15))
    assert_views_close(actual, expected)
    assert_gradients_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs))


def test_empty_batch_has_empty_outputs_and_zero_gradients(model, device, monkeypatch):
    arguments = move((model.prepare(make_objects()), *make_arguments(0)), device)
    enable_kernels(monkeypatch)
    views = model.to(device)(*arguments, SIZE)
    assert views.colour.shape == (0, 3, *SIZE)
    assert not compute_gradients(views, [model.transforms])[0].any()


def test_op_count_is_independent_of_view_count(model, monkeypatch):
    """Meta tensors have no values, so a host sync would raise."""
    sources = move(model.prepare(make_objects()), "meta")
    model.to("meta")
    enable_kernels(monkeypatch)
    small_batch = move(make_arguments(2), "meta")
    large_batch = move(make_arguments(64), "meta")
    counts = count_ops(lambda: model.draw(sources, *small_batch))
    assert counts == count_ops(lambda: model.draw(sources, *large_batch))
    assert counts["mvdet.warp_layers.default"] + counts["mvdet.warp_blended.default"] == 1


@pytest.mark.parametrize("kind", ["layered", "solid"])
def test_model_traces_as_one_graph(kind, monkeypatch):
    model = make_model(kind)
    with torch.no_grad():
        arguments = move((model.prepare(make_objects()), *make_arguments(2)), "meta")
    enable_kernels(monkeypatch)
    views = torch.compile(model.to("meta"), fullgraph=True, backend="eager")(*arguments, SIZE)
    assert views.colour.shape == (2, 3, *SIZE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_model_does_not_synchronise(model, device):
    with torch.no_grad():
        arguments = move((model.prepare(make_objects()), *make_arguments(64)), device)
    model.to(device)(*arguments).colour.sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.draw(*arguments)
        model(*arguments).colour.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.transforms.grad.any()


def build_kernels():
    from mvdet.potemkin.kernels import blended, layered
    from mvdet.potemkin.kernels.blocks import WARP_COUNT

    types = dict.fromkeys(["index", "order", "tile_table"], "*i64") | {"label_output": "*i8"}
    types |= dict.fromkeys(["height", "width", "part_count", "source_height", "source_width", "flow_side"], "i32")
    uint8_outputs = dict.fromkeys(["colour_output", "alpha_output"], "*u8")
    for kernel, overrides, constants in [
        (layered.forward_kernel, uint8_outputs, {}),
        (layered.backward_kernel, {}, {"NEEDS_TEXEL_GRADIENT": True}),
        (blended.forward_kernel, {}, {"HAS_ALPHA_FIELDS": False}),
        (blended.backward_kernel, {}, {"HAS_ALPHA_FIELDS": True, "NEEDS_IMAGE_GRADIENT": True}),
    ]:
        signature = dict.fromkeys(kernel.arg_names, "*fp32") | types | overrides
        compile_kernel(kernel, signature, constants, num_warps=WARP_COUNT)


def test_kernels_build_for_sm80_and_sm90():
    run_without_interpreter(build_kernels)
