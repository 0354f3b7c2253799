"""The CUDA path of the renderer and the scene generator. Without a GPU, Triton's interpreter runs the kernels."""

import pytest
import torch

from mvdet.ops import crop
from mvdet.pipelines.demo import built_in_catalogue
from mvdet.render import renderer
from mvdet.render.backdrops import Backdrops
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.render.rasterization.z_buffer import allocate_z_buffer
from mvdet.render.renderer import render
from mvdet.render.scenes import SceneMaker
from mvdet.render.shading import masking
from mvdet.render.shapes.solids import box_mesh
from mvdet.render.views import ViewSettings
from tests.devices.checks import (
    compile_kernel,
    count_ops,
    generate_triton_source,
    run_full_graph,
    run_without_interpreter,
)
from tests.render.cases import assert_agree, make_arguments, make_instance_arguments, make_triangle_soup

triton_rasterizer = pytest.importorskip("mvdet.render.rasterization.triton_rasterizer")
triton_kernels = pytest.importorskip("mvdet.render.rasterization.triton_kernels")

SETTINGS = SceneSettings(width=64, height=48, neighbours=0.6, borders=0.4, halved=0.4)


@pytest.fixture(scope="module")
def scene_sources():
    return built_in_catalogue(range(1)), Backdrops.generated(2), ViewSettings()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes masked lanes in numpy.
@pytest.mark.parametrize(
    ("distance", "samples", "queue_length"),
    [
        pytest.param(1.5, 2, 1000, id="antialiased"),
        pytest.param(0.45, 1, 1000, id="clipped"),
        pytest.param(1.2, 1, 3, id="full_queue"),
    ],
)
def test_triton_rasterizer_matches_tensor_rasterizer(device, monkeypatch, distance, samples, queue_length):
    monkeypatch.setattr(renderer, "supports_triton", lambda device: True)
    monkeypatch.setattr(triton_rasterizer, "MAX_QUEUE_LENGTH", queue_length)
    if device.type == "cpu":  # The interpreter takes as long for a wide block as for a narrow one.
        monkeypatch.setattr(triton_rasterizer, "TRIANGLE_BLOCK_SIZE", 128)
        monkeypatch.setattr(triton_rasterizer, "PIXEL_BLOCK_SIZE", 1024)
        monkeypatch.setattr(triton_rasterizer, "LARGE_PROGRAM_COUNT", 2)
    meshes = [make_triangle_soup(0), box_mesh((1, 2, 1))]
    index = torch.tensor([[-1, -1], [0, -1]] if queue_length < 10 else [[1, 0], [-1, 1]])
    bank, *arguments = make_instance_arguments(meshes, index, distance)
    options = {"samples": samples, "near": 0.3}
    assert_agree(render(bank, *arguments, **options, backend="tensor"), render(bank.to(device), *arguments, **options))


def compile_rasterizer_kernels():
    pointers = dict.fromkeys(["vertices", "projections", "near_planes", "materials", "sample_offsets"], "*fp32")
    pointers |= dict.fromkeys(["faces", "levels", "textures"], "*i32") | dict.fromkeys(["texels", "silhouettes"], "*u8")
    pointers |= dict.fromkeys(["face_spans", "keys", "queue", "queue_length"], "*i64")
    signature = pointers | dict.fromkeys(triton_kernels.SIZE_PARAMETERS, "i32")
    for is_enabled in (False, True):
        constants = {"HAS_TRANSPARENT_TEXEL": is_enabled, "WITH_SILHOUETTES": is_enabled, "BLOCK_SIZE": 32}
        compile_kernel(triton_kernels.rasterize_small_triangles, signature, constants | {"MAX_AREA": 48}, num_warps=1)
        compile_kernel(triton_kernels.rasterize_large_triangles, signature, constants, num_warps=1)


def test_triton_kernels_compile_for_ampere_and_hopper():
    run_without_interpreter(compile_rasterizer_kernels)


@pytest.mark.parametrize("has_instances", [False, True])
def test_shader_is_one_graph_with_the_eager_values_and_gradients(device, has_instances):
    meshes = [make_triangle_soup(1), box_mesh((1, 2, 1))]
    index = torch.tensor([[0, -1, 1], [-1, 1, 0]])
    bank, *arguments = make_instance_arguments(meshes, index) if has_instances else make_arguments(meshes)
    bank = bank.to(device)
    leaves = [values.requires_grad_() for values in (*arguments[1:3], bank.vertices, arguments[-1].colours)]

    def render_with_gradients():
        out = render(bank, *arguments, attributes=bank.tints)
        return out, torch.autograd.grad(out.over(0.5).square().sum() + out.depth.sum() + out.normals.sum(), leaves)

    expected, expected_gradients = render_with_gradients()
    out, gradients = run_full_graph(render_with_gradients)
    assert_agree(expected, out, share=0)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_scenes_are_full_graphs_and_match_the_cpu(device, scene_sources, monkeypatch):
    expected = SceneMaker(*scene_sources)(3, SETTINGS, Draws(0))
    monkeypatch.setattr(crop, "_resize_bytes", lambda images, *rest: crop._gather_crops(images.flatten(), 256, *rest))
    maker = SceneMaker(*scene_sources, device, "auto" if device.type == "cuda" else "tensor")
    scenes = run_full_graph(lambda: maker(3, SETTINGS, Draws(0)))
    assert (scenes.images.cpu() - expected.images).abs().mean() < 0.003
    assert (scenes.slots.cpu() != expected.slots).float().mean() < 0.002
    torch.testing.assert_close(scenes.boxes.cpu(), expected.boxes, atol=1, rtol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the benchmarks run the compiled kernels")
def test_inductor_lowers_scenes_and_fuses_the_shader_into_one_kernel(scene_sources, monkeypatch):
    monkeypatch.setattr(crop, "_resize_bytes", lambda images, *rest: crop._gather_crops(images.flatten(), 256, *rest))
    maker = SceneMaker(*scene_sources, "cpu", "tensor")
    sources = generate_triton_source(lambda: maker(2, SETTINGS, Draws(0)), monkeypatch)
    shader_source = max(sources, key=len)
    assert shader_source.count("@triton.jit") == shader_source.count("@triton_heuristics.fixed_config") == 1
    assert not any("extern_kernels." in source for source in sources)


def test_batched_crops_match_the_cpu_kernel(device):
    images = torch.randint(256, (2, 3, 20, 20), dtype=torch.uint8)
    crops = torch.tensor([[0, 0, 0, 20, 20, 0], [1, 3, 5, 9, 20, 1], [1, 19, 2, 20, 3, 0]])
    batched = crop._gather_crops(images.flatten().to(device), 20, crops.to(device), (13, 17))
    torch.testing.assert_close(batched.cpu(), crop.resize_crops(images, crops, (13, 17)), atol=1.1 / 255, rtol=0)


def test_scene_op_count_is_independent_of_the_batch(scene_sources, monkeypatch):
    """The meta device takes the CUDA branches, and fails on any op that would copy a value to the host."""
    monkeypatch.setattr(renderer, "supports_triton", lambda device: True)
    monkeypatch.setattr(triton_rasterizer, "rasterize_with_triton", lambda bank, *rest: allocate_z_buffer(*rest))
    monkeypatch.setattr(masking, "uses_static_shapes", lambda: True)
    maker = SceneMaker(*scene_sources, "meta")
    small, large = (count_ops(lambda count=count: maker(count, SETTINGS, Draws(0))) for count in (2, 64))
    assert small == large


def test_rendering_backward_op_count_is_independent_of_the_batch(monkeypatch):
    monkeypatch.setattr(renderer, "_select_rasterizer", lambda *_: lambda bank, *rest: allocate_z_buffer(*rest))
    monkeypatch.setattr(masking, "uses_static_shapes", lambda: True)
    bank, _, rotation, translation, camera, size, *_ = make_arguments([make_triangle_soup(0)])
    bank = bank.to("meta")
    translation = translation.to("meta").requires_grad_()

    def differentiate(count):
        index = torch.zeros(count, dtype=torch.long, device="meta")
        torch.autograd.grad(render(bank, index, rotation, translation, camera, size).over(0.0).sum(), translation)

    assert count_ops(lambda: differentiate(2)) == count_ops(lambda: differentiate(64))
