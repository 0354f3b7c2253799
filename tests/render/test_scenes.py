import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mvdet.geometry.boxes import box_of_mask
from mvdet.geometry.camera import project, transform
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.pipelines.demo import built_in_catalogue
from mvdet.render.axes import object_axes
from mvdet.render.backdrops import Backdrops
from mvdet.render.catalogue import Catalogue
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.render.scenes import SceneMaker
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.views import ViewSettings, sample_views

SETTINGS = SceneSettings(width=160, height=120, neighbours=0.6, borders=0.4, halved=0.4, close_ups=0.3)


@pytest.fixture(scope="module")
def maker():
    return SceneMaker(built_in_catalogue(range(2)), Backdrops.generated(2), ViewSettings())


def test_labels_describe_the_pixels(maker):
    scenes = maker(6, SETTINGS, Draws(0))
    layout = scenes.layout
    assert scenes.labelled.sum() >= 6
    assert 0 <= scenes.images.min() <= scenes.images.max() <= 1
    for scene, slot in scenes.labelled.nonzero().tolist():
        mask = scenes.slots[scene] == slot
        points = transform(scenes.xyz[scene][:, mask].T, layout.rotation[scene, slot], layout.translation[scene, slot])
        assert (project(points, layout.camera[scene]) - (mask.nonzero().flip(-1) + 0.5)).abs().max() < 0.6
        assert scenes.boxes[scene, slot].tolist() == box_of_mask(mask).tolist()


def test_a_key_fixes_the_scenes(maker):
    first, again, other = (maker(2, SETTINGS, Draws(*key)).images for key in ((1, 2), (1, 2), (2, 1)))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@given(st.floats(-90, 80), st.floats(0, 10), st.floats(-180, 0), st.floats(0, 1))
def test_views_stay_in_their_ranges(low, span, roll, level):
    views = sample_views(ViewSettings([10.0, 50.0], [low, low + span], [roll, 5.0], level), 50, Draws(0))
    assert (views >= torch.tensor([10, low, roll]) - 0.05).all()
    assert (views <= torch.tensor([50, low + span, 5]) + 0.05).all()


@pytest.mark.parametrize(("up", "front"), [("y", None), ("z", None), ("-x", "y"), ("Z", "+x")])
def test_a_file_in_other_axes_and_units_gives_the_same_class(up, front):
    mesh, axes = make_shape("chair", 0), object_axes(up, front)
    stored = mesh.moved(axes.T, torch.tensor([40.0, -7, 300]), 1000)
    catalogue = Catalogue.of({"chair": [stored]}, {"chair": [axes]})
    assert torch.det(axes) == 1
    torch.testing.assert_close(catalogue.meshes[0].vertices, Catalogue.of({"chair": [mesh]}).meshes[0].vertices)
    pose = view_to_rotation(torch.tensor([[30.0, 10, 5]])), torch.tensor([[0.2, 0.1, 5]])
    reported = transform(stored.vertices, *catalogue.shapes.reported_pose(torch.tensor([0]), *pose))
    expected = transform(catalogue.meshes[0].vertices, *pose) * catalogue.shapes.radii
    torch.testing.assert_close(reported, expected, atol=0.01, rtol=1e-4)


def test_each_pixel_shows_the_nearest_instance(maker):
    settings = SceneSettings(width=96, height=72, groups=4, neighbours=1, clutter=1, occluders=0, halved=0)
    scenes = maker(4, settings, Draws(3), with_depth=True)
    layout = scenes.layout
    rotation = layout.rotation * layout.stretch[..., None, :]
    cameras = layout.camera.repeat_interleave(16, 0)
    poses = rotation.flatten(0, 1), layout.translation.flatten(0, 1)
    separate = maker.render(layout.meshes.flatten(), *poses, cameras, (72, 96))
    masks = separate.mask.unflatten(0, (4, 16)) & layout.present[..., None, None]
    depths = separate.depth.unflatten(0, (4, 16)).where(masks, torch.inf)
    is_overlap = masks.sum(1) > 1
    assert is_overlap.sum() > 2000
    assert torch.equal(scenes.silhouettes, masks)
    assert torch.equal(scenes.slots >= 0, masks.any(1))
    # Where two surfaces cross within a pixel, the nearest sample and the nearest centroid may disagree.
    assert (scenes.slots != depths.argmin(1))[is_overlap].float().mean() < 0.005
    assert (scenes.depth - depths.amin(1))[is_overlap].max() < 0.1
    visible_areas = (scenes.slots[:, None] == torch.arange(16)[:, None, None]).sum((2, 3))
    torch.testing.assert_close(scenes.visible, visible_areas / masks.sum((2, 3)).clamp(min=1))
