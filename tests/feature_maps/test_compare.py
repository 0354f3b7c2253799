from dataclasses import replace

import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import avg_pool2d, grid_sample

from mvdet.errors import MvdetError
from mvdet.feature_maps.album import Album
from mvdet.feature_maps.compare.chart import chart
from mvdet.feature_maps.compare.comparer import Guesses, compare
from mvdet.feature_maps.compare.meshes import MOST_FACES, mesh_of, mesh_tensors, simplified
from mvdet.feature_maps.compare.parts import Parts
from mvdet.feature_maps.compare.refine import SURE_MATCH
from mvdet.feature_maps.detector import FeatureMapDetector
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.settings import SearchSettings
from mvdet.features.base import cell_centres
from mvdet.features.dino import Dino
from mvdet.geometry.boxes import box_of_mask
from mvdet.geometry.camera import intrinsics, transform
from mvdet.geometry.lens import Lens
from mvdet.geometry.refine import rotation_matrix
from mvdet.geometry.viewpoint import rotation_angle, view_to_pose
from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.backdrops import Backdrops
from mvdet.render.bank import MeshBank
from mvdet.render.catalogue import Catalogue
from mvdet.render.draws import Draws
from mvdet.render.renderer import render
from mvdet.render.scenes import SceneMaker
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.views import ViewSettings, spread_views

SIZE = 200, 240
CAMERA = intrinsics(torch.tensor(260.0), torch.tensor([120.0, 100.0]))
CENTRES = torch.tensor([[1.2, 0.6, 5.0], [-1.0, -0.5, 5.5], [0.3, 0.8, 6.0]])
ROTATIONS = view_to_pose(torch.tensor([[40.0, 25, 100], [130, 35, -30], [300, 20, 170]]), CENTRES)


@pytest.fixture(scope="module")
def chair():
    return Catalogue.of({"chair": [make_shape("chair", 0)]})


def photographed(catalogue, lens):
    """The album, and the masks."""
    shot = render(MeshBank.pack(catalogue.meshes), torch.zeros(3, dtype=torch.long), ROTATIONS, CENTRES, CAMERA, SIZE)
    images = shot.over(Backdrops.generated(3).sample(3, SIZE, Draws(0)))
    grid = lens.straighten(cell_centres(*SIZE, "cpu")).view(1, *SIZE, 2) / torch.tensor(SIZE[::-1]) * 2 - 1
    return Album.of(list(grid_sample(images, grid.expand(3, -1, -1, -1), align_corners=False)), [lens] * 3), shot.mask


def refined(catalogue, album, photos, ground=0 * CENTRES):
    turns = rotation_matrix(torch.tensor([[0.12, -0.1, 0.05], [-0.1, -0.1, -0.1], [0.05, 0.15, 0.0]]))
    voters = album.lenses.project(transform(catalogue.shapes.hulls, ROTATIONS, CENTRES) * 0.3 + 0.7 * CENTRES[:, None])
    voters = torch.cat([voters, torch.ones_like(voters[..., :1])], -1)
    hulls, zeros = catalogue.shapes.hulls.expand(3, -1, -1), torch.zeros(3)
    guesses = Guesses(photos, zeros.long(), hulls, turns @ ROTATIONS, CENTRES * 1.06 + 0.03, zeros, voters, ground)
    return compare(MeshBank.pack(catalogue.meshes), album, guesses, 3)


@pytest.mark.parametrize("distortion", [None, torch.tensor([-0.5, 0.2, 0.0, 0.01])])
def test_comparing_recovers_a_pose_through_any_lens(chair, distortion):
    found, match = refined(chair, photographed(chair, Lens(CAMERA, distortion))[0], torch.arange(3))
    assert rotation_angle(found.rotation, ROTATIONS).max() < 2.5
    torch.testing.assert_close(found.translation, CENTRES, rtol=0.02, atol=0.02)
    assert match.min() > 0.6


def test_the_ground_never_bends_a_pose(chair):
    album = photographed(chair, Lens(CAMERA))[0]
    free, grounded = (refined(chair, album, torch.arange(3), up)[0] for up in (0 * CENTRES, ROTATIONS[..., 0]))
    torch.testing.assert_close(grounded.rotation, free.rotation)


def test_a_part_that_is_not_there_matches_poorly(chair):
    empty = Album.of(list(Backdrops.generated(3).sample(3, SIZE, Draws(0))), [Lens(CAMERA)] * 3)
    assert refined(chair, empty, torch.arange(3))[1].max() < SURE_MATCH


def test_the_atlas_poses_a_part_that_the_votes_know_nothing_of(chair):
    extractor = Dino()
    extractor.fetch_weights()
    near = torch.tensor([[50.0, 35, 90], [120, 25, -20], [310, 30, 180]])
    views = torch.cat([near, spread_views(ViewSettings(elevation=[0, 90], roll=[-180, 180]), 40, 1)])
    atlas = chart(SceneMaker(chair, Backdrops.generated(2), ViewSettings()), [0], views, extractor, Draws(0))
    voter, parts = LearnedVoter(extractor.dimensions, 1, 8, [1]), Parts.of(chair, atlas, upright=False)
    detector = FeatureMapDetector(chair.names, chair.shapes, extractor, voter, SearchSettings(), parts)
    album, masks = photographed(chair, Lens(CAMERA))
    with torch.no_grad():
        for image, mask, rotation in zip(album.images, masks, ROTATIONS, strict=True):
            found = detector.explain(image, CAMERA, box_of_mask(mask)[None], torch.tensor([0]))
            assert rotation_angle(found.rotation[0], rotation) < 3

    damaged = parts.state_dict() | {"mesh0_faces": parts.mesh0_faces + 10**6}
    with pytest.raises(MvdetError, match="faces name others"):
        Parts(damaged)


def test_a_fine_textured_mesh_is_kept_smaller_and_looks_the_same():
    ball = trimesh.creation.icosphere(7, 0.55)
    vertices = torch.tensor(ball.vertices, dtype=torch.float32)
    texture = torch.nn.functional.interpolate(torch.rand(1, 3, 4, 4), 600, mode="bilinear")[0]
    materials = Material(torch.tensor([1.0, 0, 0, 1]), gloss=0), Material(texture=texture, gloss=0)
    faces = torch.tensor(ball.faces)
    upper = (vertices[faces[:, 0], 1] > 0).long()
    mesh = Mesh(vertices, faces, vertices / 0.55, None, vertices[:, :2] * 0.8 + 0.5, materials, upper)
    kept = mesh_of(mesh_tensors(simplified(mesh)))
    pose = ROTATIONS[0], torch.tensor([0.0, 0, 4]), CAMERA
    before, after = avg_pool2d(render(MeshBank.pack([mesh, kept]), torch.arange(2), *pose, SIZE).over(0.5), 2)
    assert len(kept.faces) < MOST_FACES < len(mesh.faces)
    assert (before - after).abs().sum() < 0.03 * (before - 0.5).abs().sum()
    assert simplified(kept) is kept


@given(st.floats(-90, 60), st.floats(0, 30), st.floats(0, 180))
def test_spread_views_keep_to_their_ranges(lowest, span, roll):
    settings = ViewSettings(elevation=[lowest, lowest + span], roll=[-roll, roll])
    views = spread_views(settings, 1000, 10)
    assert 10 <= len(views) <= len(spread_views(replace(settings, elevation=[-90, 90]), 1000, 10))
    assert lowest - 0.01 <= views[:, 1].min() <= views[:, 1].max() <= lowest + span + 0.01
    assert views[:, 2].abs().max() <= roll + 0.01
