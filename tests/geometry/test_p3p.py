import cv2
import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from mvdet.geometry.camera import transform, unproject
from mvdet.geometry.p3p import solve_p3p
from mvdet.geometry.viewpoint import rotation_angle


@pytest.mark.parametrize("distance", [3.0, 10.0, 200.0])
@pytest.mark.parametrize(("dtype", "degrees"), [(torch.float32, 0.5), (torch.float64, 1e-3)])
def test_the_true_pose_is_among_the_solutions(scene, distance, dtype, degrees):
    s = scene(4000, 3, distance=distance, dtype=dtype)
    rotations, _, valid = solve_p3p(s.matches.points, unproject(s.matches.pixels, s.camera))
    error = rotation_angle(rotations, s.rotation[:, None]).where(valid, 180).amin(-1)
    assert (error < degrees).float().mean() > 0.997


def test_every_solution_is_a_rotation_that_puts_the_points_on_their_rays():
    points, rays = torch.randn(4000, 3, 3), torch.randn(4000, 3, 3) * 0.3 + torch.tensor([0, 0, 1])
    rotations, translations, valid = solve_p3p(points, rays)
    gap = normalize(transform(points[:, None], rotations, translations), dim=-1) - normalize(rays, dim=-1)[:, None]
    assert valid.sum() > 4000
    assert gap[valid].abs().flatten(1).amax(1).quantile(0.995) < 1e-3
    torch.testing.assert_close(rotations.det(), torch.ones(4000, 4))


def test_finds_as_many_solutions_as_opencv(scene):
    s = scene(200, 3, distance=3.0, dtype=torch.float64)
    _, _, valid = solve_p3p(s.matches.points, unproject(s.matches.pixels, s.camera))
    problems = zip(s.matches.points.numpy(), s.matches.pixels.numpy(), s.camera.numpy(), strict=True)
    counts = [cv2.solveP3P(*problem, None, cv2.SOLVEPNP_P3P)[0] for problem in problems]
    assert np.mean(valid.sum(-1).numpy() == counts) > 0.97


def test_an_equilateral_triangle_seen_head_on_has_four_poses():
    angles = torch.arange(3, dtype=torch.float64) * 2 * torch.pi / 3
    points = torch.stack([angles.cos(), angles.sin(), 0 * angles], -1)
    rotations, translations, valid = solve_p3p(points, points + torch.tensor([0, 0, 4]))
    assert valid.all()
    assert (rotation_angle(rotations[:, None], rotations) + 90 * torch.eye(4)).min() > 5
    assert (translations - torch.tensor([0, 0, 4])).norm(dim=-1).min() < 1e-5


def test_degenerate_triples_have_no_pose():
    line = torch.arange(3.0)[:, None].expand(3, 3)
    points = torch.stack([torch.zeros(3, 3), line, torch.eye(3), torch.full((3, 3), torch.nan)])
    rays = torch.stack([torch.eye(3), line + torch.tensor([0, 0, 5]), torch.zeros(3, 3), torch.eye(3)])
    rotations, translations, valid = solve_p3p(points, rays)
    assert not valid.any()
    assert (rotations == torch.eye(3)).all()
    assert (translations == 0).all()


@pytest.mark.parametrize("batch", [(), (0,), (2, 5)])
def test_batch_shapes(batch):
    results = solve_p3p(torch.randn(*batch, 3, 3), torch.randn(*batch, 3, 3))
    assert [r.shape for r in results] == [(*batch, 4, 3, 3), (*batch, 4, 3), (*batch, 4)]


def test_two_slots_rarely_lose_the_true_pose(scene):
    s = scene(4000, 3)
    rotations, _, valid = solve_p3p(s.matches.points, unproject(s.matches.pixels, s.camera), limit=2)
    assert valid.shape == (4000, 2)
    assert (rotation_angle(rotations, s.rotation[:, None]).where(valid, 180).amin(-1) < 0.5).float().mean() > 0.97
