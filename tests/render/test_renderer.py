"""Known answers, from each of the renderer's paths."""

import math
from dataclasses import replace

import pytest
import torch

from mvdet.errors import MvdetError
from mvdet.geometry.camera import intrinsics, project, transform
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.bank import MeshBank
from mvdet.render.lighting import Lights, Paint
from mvdet.render.renderer import render
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.shapes.solids import box_mesh, ellipsoid, join, placed
from mvdet.render.srgb import to_linear, to_srgb

# At z = 2, one unit is 16 pixels, so that `square()` covers pixels 8 to 23.
CAMERA = intrinsics(torch.tensor(32.0), torch.tensor([16.0, 16.0]))
AHEAD = torch.tensor([0.0, 0, 2])
HEADLIGHT = Lights(torch.tensor([[[0.0, 0, -1]]]), torch.ones(1, 1, 3), torch.zeros(1, 3))
ONE = torch.tensor([0])


def square(colour=(1.0, 1, 1, 1), z=0.0, half=(0.5, 0.5), texture=None, gloss=0.0, name="whole"):
    uv = torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]])
    vertices = torch.cat([(2 * uv - 1) * torch.tensor(half), torch.full((4, 1), z)], 1)
    material = Material(torch.tensor(colour), texture, gloss)
    return Mesh(vertices, torch.tensor([[0, 1, 2], [0, 2, 3]]), uv=uv, materials=(material,), part_names=(name,))


@pytest.fixture(params=["auto", "tensor"])
def draw(request, device):
    def draw(mesh, **options):
        defaults = {"index": ONE, "rotation": torch.eye(3), "translation": AHEAD, "camera": CAMERA, "size": (32, 32)}
        arguments = defaults | {"lights": HEADLIGHT, "backend": request.param} | options
        out = render(MeshBank.pack([mesh]).to(device), **arguments)
        return replace(out, **{name: values.cpu() for name, values in vars(out).items() if values is not None})

    return draw


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_a_square_fills_exactly_its_pixels(draw, samples):
    out = draw(square(), samples=samples, size=(30, 27))
    inside = torch.zeros(1, 30, 27, dtype=torch.bool)
    inside[:, 8:24, 8:24] = True
    assert torch.equal(out.mask, inside)
    assert torch.equal(out.parts, inside.long() - 1)
    torch.testing.assert_close(out.alpha[:, 0], inside.float())
    torch.testing.assert_close(out.depth, inside * 2.0)
    torch.testing.assert_close(out.normals, inside[:, None] * torch.tensor([0.0, 0, -1])[:, None, None])
    torch.testing.assert_close(out.xyz[0, :, 10, 20], torch.tensor([4.5 / 16, -5.5 / 16, 0]))


def test_object_coordinates_project_to_their_own_pixel(draw):
    camera = torch.tensor([[70.0, 3, 30], [0, 60, 22], [0, 0, 1]])
    rotation = view_to_rotation(torch.tensor([40.0, 25, 10])) * torch.tensor([1.1, 0.9, 1])
    out = draw(make_shape("chair", 0), rotation=rotation, camera=camera, size=(48, 64), samples=1)
    points = transform(out.xyz.movedim(1, -1)[out.mask], rotation, AHEAD)
    assert len(points) > 100
    torch.testing.assert_close(project(points, camera), out.mask[0].nonzero().flip(1) + 0.5, atol=0.01, rtol=0)
    torch.testing.assert_close(points[:, 2], out.depth[out.mask])
    normals = out.normals.movedim(1, -1)[out.mask]
    torch.testing.assert_close(normals.norm(dim=1), torch.ones(len(points)))
    assert (normals * points).sum(1).max() < 1e-4


def test_a_stretch_in_the_rotation_is_a_stretch_of_the_mesh(draw):
    mesh, stretch = (
        box_mesh((1, 1, 1)).moved(view_to_rotation(torch.tensor([30.0, 20, 0])), 0),
        torch.tensor([0.5, 1, -1]),
    )
    posed, built = draw(mesh, rotation=stretch.diag()), draw(replace(mesh, vertices=mesh.vertices * stretch))
    assert (posed.normals - built.normals).abs().mean() < 1e-3


def test_skipped_maps_have_no_pixels_and_the_rest_are_unchanged(draw):
    full, some = draw(square()), draw(square(), skip=["depth", "normals", "parts"])
    assert (some.depth.shape, some.normals.shape, some.parts.shape) == ((1, 0, 0), (1, 3, 0, 0), (1, 0, 0))
    torch.testing.assert_close([some.colour, some.mask, some.xyz], [full.colour, full.mask, full.xyz])
    assert draw(square(), skip=["xyz"]).xyz.numel() == 0


def test_over_is_the_same_with_and_without_gradients(draw):
    out, backgrounds = draw(ellipsoid((1, 1, 1))), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(
        out.over(backgrounds), replace(out, alpha=out.alpha.clone().requires_grad_()).over(backgrounds)
    )


def test_the_nearer_part_hides_the_farther_in_either_order(draw):
    near, far = square(z=-0.5, half=(0.1, 0.1), name="near"), square(name="far")
    for mesh in (join([near, far]), join([far, near])):
        parts = draw(mesh).parts[0]
        assert [mesh.part_names[part] for part in parts[16, [16, 9]]] == ["near", "far"]


def test_of_two_coincident_faces_the_front_shows(draw):
    away, towards = square(name="away"), square(name="towards")
    mesh = join([away, replace(towards, faces=towards.faces.flip(1))])
    out = draw(mesh, rotation=view_to_rotation(torch.tensor([150.0, 20, 0])))
    assert out.parts[out.mask].unique().tolist() == [1]


def test_light_is_linear_and_the_picture_is_srgb(draw):
    slanted = replace(HEADLIGHT, directions=torch.tensor([[[math.sqrt(3), 0, -1]]]))
    assert draw(square(), lights=slanted).colour[0, 0, 16, 16] == pytest.approx(0.7354, abs=1e-3)
    half = draw(square(half=(0.5 + 1 / 32, 0.5)))
    assert half.alpha[0, 0, 16, 24] == 0.5
    assert half.colour[0, 0, 16, 24] == pytest.approx(1, abs=1e-3)
    assert half.over(0.0)[0, 0, 16, 24] == pytest.approx(0.7354, abs=1e-3)


def test_srgb_round_trip():
    values = torch.linspace(0, 1, 256)
    torch.testing.assert_close(to_srgb(to_linear(values)), values)


def test_a_texture_comes_out_as_it_went_in(draw):
    texture = torch.randint(256, (3, 16, 16), dtype=torch.uint8)
    torch.testing.assert_close(
        draw(square(texture=texture), samples=1).colour[0, :, 8:24, 8:24], texture / 255, atol=1e-3, rtol=0
    )


def test_a_shrunken_texture_averages_in_linear_light(draw):
    checks = ((torch.arange(128)[:, None] + torch.arange(128)) % 2 * 255).byte().expand(3, -1, -1)
    out = draw(square(texture=checks, half=(0.43, 0.47)), samples=1)
    assert (out.colour[0, 0][out.mask[0]] - 0.7354).abs().max() < 0.01


def test_vertex_colours_multiply_the_material(draw):
    mesh = replace(square((0.5, 1, 1, 1)), colours=torch.tensor([[0.0, 1, 0], [1, 1, 0], [1, 1, 0], [0, 1, 0]]))
    colour = to_linear(draw(mesh).colour[0, :, 10, 19])
    torch.testing.assert_close(colour, torch.tensor([0.5 * 11.5 / 16, 1, 0]), atol=1e-3, rtol=0)


def test_glass_tints_what_is_behind_it_and_counts_as_a_surface(draw):
    wall, pane = square((0, 0, 1.0, 1), half=(0.25, 0.5)), square((1.0, 0, 0, 0.4), z=-0.1, name="pane")
    hidden = square((0, 1.0, 0, 0.5), z=0.5, half=(0.2, 0.2))
    slanted = Lights(torch.tensor([[[0, math.sqrt(3), -1]]]), torch.full((1, 1, 3), 2.0), torch.zeros(1, 3))
    out = draw(join([wall, pane, hidden]), lights=slanted)
    assert out.alpha[0, 0, 10, 9] == pytest.approx(0.44, abs=0.01)
    assert out.alpha[0, 0, 12, 16] == pytest.approx(1)
    torch.testing.assert_close(to_linear(out.colour[0, :, 10, 13]), torch.tensor([0.375, 0, 0.56]), atol=0.01, rtol=0)
    assert out.depth[0, 16, 16] == pytest.approx(1.9)
    assert out.parts[0, 16, 16] == 1
    assert draw(join([wall, hidden])).colour[0, 1, 16, 16] == 0


def test_a_texture_s_opacity_cuts_holes(draw):
    texture = torch.full((4, 16, 16), 255, dtype=torch.uint8)
    texture[3, :, :8] = 0
    out = draw(join([square(texture=texture), square(z=1.0, half=(0.3, 0.3))]))
    assert out.depth[0, 16, [9, 14, 18]].tolist() == pytest.approx([0, 3, 2])


def test_gloss_makes_a_highlight_and_reflects_the_environment(draw):
    black = torch.tensor([0.0, 0, 0, 1])
    matt, polished = (replace(ellipsoid((1.5, 1.5, 1.5)), materials=(Material(black, gloss=g),)) for g in (0, 0.8))
    assert draw(matt).colour.max() == 0
    shine = draw(polished).colour[0, 0]
    assert shine[15:17, 15:17].min() > 0.5 > 0.1 > shine[16, 22]

    sky = torch.zeros(1, 3, 8, 16)
    sky[:, 2, :4], sky[:, 0, 4:] = 1, 1
    for up, top in [(None, 2), (torch.tensor([[0.0, 1, 0]]), 0)]:
        colour = draw(polished, lights=replace(HEADLIGHT, colours=torch.zeros(1, 1, 3), environment=sky, up=up)).colour
        assert (colour[0, :, 10, 16].argmax(), colour[0, :, 22, 16].argmax()) == (top, 2 - top)
        assert colour[0, top, 4, 16] > colour[0, top, 12, 16], "a grazing view reflects more"


def test_ambient_light_falls_from_above(draw):
    lights = Lights(torch.zeros(1, 0, 3), torch.zeros(1, 0, 3), torch.ones(1, 3))
    colour = draw(ellipsoid((1.5, 1.5, 1.5)), lights=lights).colour[0, 0]
    assert colour[7, 16] > colour[16, 16] > colour[25, 16] > 0


def test_paint_differs_from_view_to_view(draw):
    pattern = torch.zeros(1, 3, 2, 8)
    pattern[:, 2, :, 4:] = 1
    colours = torch.tensor([[[1.0, 0, 0, 1]], [[0, 1, 0, 1]]])
    out = draw(
        square(), index=ONE.repeat(2), paint=Paint(colours, torch.zeros(2, 1), pattern, torch.tensor([[0], [0.5]]))
    )
    expected = torch.tensor([[[1, 1], [0, 0], [0, 0]], [[0, 0], [0.5, 0.5], [0, 0.5]]])
    torch.testing.assert_close(to_linear(out.colour[:, :, 16, [10, 22]]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("x", [0.001, 0.013, 0.027, 0.04, 0.055])
def test_an_upright_wire_a_quarter_of_a_pixel_wide_never_vanishes(draw, x):
    out = draw(placed(square(half=(1 / 128, 0.5)), (x, 0, 0)))
    torch.testing.assert_close(out.alpha[0, 0, 8:24].sum(1), torch.full((16,), 0.25))


def test_a_floor_that_runs_behind_the_camera_is_clipped(draw):
    floor = square(half=(50.0, 50.0)).moved(
        torch.tensor([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]), torch.tensor([0, 1.0, 0])
    )
    expected = 32 / (torch.arange(17, 32) - 15.5)
    out = draw(floor, samples=1)
    assert not out.mask[0, :16].any()
    torch.testing.assert_close(out.depth[0, 17:], expected[:, None].expand(-1, 32), atol=0, rtol=1e-4)
    assert torch.equal(draw(floor, samples=1, near=4.0).mask[0, 17:, 5], expected > 4)


def test_a_closed_mesh_has_no_cracks_from_inside(draw):
    views = view_to_rotation(torch.rand(8, 3) * 360)
    out = draw(ellipsoid((3.0, 2, 4)), index=ONE.repeat(8), rotation=views, translation=torch.zeros(3))
    assert out.alpha.min() == 1


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_units_do_not_matter(draw, unit):
    mesh, rotation = make_shape("car", 0), view_to_rotation(torch.tensor([40.0, 25, 0]))
    metres = draw(mesh, rotation=rotation, translation=3 * AHEAD)
    other = draw(mesh.moved(torch.eye(3), torch.zeros(3), unit), rotation=rotation, translation=3 * AHEAD * unit)
    assert torch.equal(metres.mask, other.mask)
    assert (metres.colour - other.colour).abs().mean() < 1e-4
    assert (metres.depth - other.depth / unit).abs().mean() < 1e-3


def test_an_empty_batch(draw):
    out = draw(square(), index=ONE[:0], rotation=torch.zeros(0, 3, 3), lights=Lights.studio(0))
    assert out.colour.shape == out.xyz.shape == (0, 3, 32, 32)
    assert out.parts.shape == (0, 32, 32)


@pytest.mark.parametrize("place", [(0, 0, -3), (9, 0, 2), (0, -1e30, 2), (math.nan, 0, 2), (0, 0, math.inf)])
def test_a_mesh_out_of_sight_leaves_the_picture_empty(draw, place):
    out = draw(box_mesh((1, 1, 1)), translation=torch.tensor(place))
    assert not out.mask.any()
    torch.testing.assert_close(out.over(0.25), torch.full((1, 3, 32, 32), 0.25))


def test_faces_without_area_draw_nothing(draw):
    mesh = square()
    out = draw(replace(mesh, faces=torch.cat([torch.tensor([[0, 0, 0], [0, 2, 2]]), mesh.faces])), samples=1)
    torch.testing.assert_close(out.colour, draw(mesh, samples=1).colour)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"index": torch.tensor([1])}, "from 0 to 0"),
        ({"index": torch.tensor([-1])}, "from 0 to 0"),
        ({"index": torch.zeros(1, 257, dtype=torch.long)}, "1 to 256 instances"),
        ({"attributes": torch.zeros(3, 2)}, r"shape \(4, C\)"),
        ({"size": (0, 5)}, "height and a width"),
        ({"samples": 0}, "samples=0"),
        ({"skip": ["colour"]}, "drawn from depth"),
        ({"near": 0.0}, "near=0"),
        ({"backend": "opengl"}, "choose from"),
        ({"rotation": torch.zeros(2, 3, 3)}, r"rotations of shape \(2, 3, 3\)"),
        ({"paint": Paint(torch.ones(1, 2, 4), torch.ones(1, 2))}, "paint colours"),
    ],
)
def test_bad_arguments_are_named(draw, options, message):
    with pytest.raises(MvdetError, match=message):
        draw(square(), **options)
