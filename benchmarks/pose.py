"""P3P RANSAC with refinement, beside PoseLib and OpenCV: `python -m benchmarks.pose`.

All three may draw the same number of triples: the power of two that holds an all-correct one 999 times in 1,000.
The peers may stop sooner; ours always draws them all. The peers solve one problem a call, so they get a pool of as
many threads as torch has.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import poselib
import torch
from torch import Tensor

from benchmarks.timing import Row, compare, print_table, require
from mvdet.geometry.camera import intrinsics, project, transform
from mvdet.geometry.matches import Matches
from mvdet.geometry.ransac import ransac_pose
from mvdet.geometry.refine import refine_pose
from mvdet.geometry.viewpoint import rotation_angle, view_to_rotation

PROBLEMS, TOLERANCE = 64, 4.0
STEPS = 2
"""From RANSAC's pose, this many refinement steps reach the peers' accuracy, which `row` checks."""
CAMERA = intrinsics(torch.tensor(600.0), torch.tensor([320.0, 240.0]))


def make_problems(count: int, wrong: float) -> tuple[Matches, Tensor]:
    """Matches with a pixel of noise, the `wrong` share of them anywhere in the picture, and the true rotations."""
    torch.manual_seed(0)
    points = torch.rand(PROBLEMS, count, 3) * 2 - 1
    rotation = view_to_rotation(torch.rand(PROBLEMS, 3) * 360)
    translation = torch.rand(PROBLEMS, 3) * 2 + torch.tensor([-1, -1, 5])
    pixels = project(transform(points, rotation, translation), CAMERA) + torch.randn(PROBLEMS, count, 2)
    is_wrong = torch.rand(PROBLEMS, count, 1).argsort(1) < wrong * count
    pixels = torch.where(is_wrong, torch.rand_like(pixels) * torch.tensor([640, 480]), pixels)
    ones = torch.ones(PROBLEMS, count)
    return Matches(points, pixels, ones, TOLERANCE * ones), rotation


def with_poselib(points: np.ndarray, pixels: np.ndarray, samples: int) -> np.ndarray:
    camera = {"model": "PINHOLE", "width": 640, "height": 480, "params": [600, 600, 320, 240]}
    options = {"max_reproj_error": TOLERANCE, "min_iterations": 0, "max_iterations": samples}
    return poselib.estimate_absolute_pose(pixels, points, camera, options, {})[0].R


def with_opencv(points: np.ndarray, pixels: np.ndarray, samples: int) -> np.ndarray:
    camera = CAMERA.double().numpy()
    found, vector, shift, inliers = cv2.solvePnPRansac(
        points, pixels, camera, None, iterationsCount=samples, reprojectionError=TOLERANCE, flags=cv2.SOLVEPNP_AP3P
    )
    if not found:
        return np.eye(3)
    kept = inliers.ravel().astype(int)
    vector, _ = cv2.solvePnPRefineLM(points[kept], pixels[kept], camera, None, vector, shift)
    return cv2.Rodrigues(vector)[0]


def row(count: int, wrong: float, samples: int, device: str) -> Row:
    matches, truth = make_problems(count, wrong)
    points, pixels = matches.points.double().numpy(), matches.pixels.double().numpy()
    matches = Matches(*(values.to(device) for values in vars(matches).values()))
    camera = CAMERA.to(device).expand(PROBLEMS, 3, 3)

    def ours() -> Tensor:
        start = ransac_pose(matches, camera, samples)
        return refine_pose(matches, camera, start.rotation, start.translation, STEPS).rotation

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:

        def pooled(solve: Callable[..., np.ndarray]) -> Callable[[], Tensor]:
            return lambda: torch.from_numpy(np.stack(list(pool.map(solve, points, pixels, [samples] * PROBLEMS))))

        peers = {"PoseLib": pooled(with_poselib), "OpenCV": pooled(with_opencv)}
        calls = {"mvdet": ours, **peers}
        errors = {name: rotation_angle(call().cpu().float(), truth) for name, call in calls.items()}
        successes = {name: int((error < 1).sum()) for name, error in errors.items()}
        medians = {name: float(error.median()) for name, error in errors.items()}
        require(successes["mvdet"] == max(successes.values()), f"poses within 1°, of {PROBLEMS}: {successes}")
        require(medians["mvdet"] < 1.05 * min(medians.values()), f"median errors in degrees: {medians}")
        name = f"P3P RANSAC, {PROBLEMS} × {count} matches, {wrong:.0%} wrong, {samples} triples"
        return compare(name, ours, dict(peers), 2, device) | {"successes": successes}


def rows(device: str = "cpu") -> list[Row]:
    return [row(100, 0.5, 64, device), row(500, 0.7, 256, device)]


if __name__ == "__main__":
    print_table(rows())
