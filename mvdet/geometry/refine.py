"""Poses fitted to all their matches: robust Levenberg-Marquardt, and the position alone in closed form."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.geometry.matches import Matches, PoseFit, check_pose


def refine_pose(
    matches: Matches,
    camera: Tensor,
    rotation: Tensor,
    translation: Tensor,
    iterations: int = 8,
    prior: Tensor | None = None,
    prior_weight: Tensor | float = 0.0,
) -> PoseFit:
    """Improve poses (B, 3, 3), (B, 3) under cameras (B, 3, 3). Differentiable.

    Minimises the sum of weight · e² / (1 + e²), where e is the reprojection error in units of the tolerance, plus
    `prior_weight` (a number, or (B,)) times the squared radians between the rotation and `prior` (B, 3, 3).
    A huge `prior_weight` therefore fits the translation alone. A step that raises the cost is not taken.
    """
    matches = by_coordinate(matches).cleaned()
    # The pose and its 6 × 6 system are small, and in double precision a huge prior does not drown the matches.
    pose = torch.cat([rotation, translation[..., None]], -1).double()
    if not isinstance(prior_weight, Tensor):
        prior_weight = pose.new_full((), prior_weight)
    stiffness = prior_weight.double().clamp(max=1e16).expand(len(pose))
    turn_unknowns = torch.eye(3, 6, dtype=pose.dtype, device=pose.device).expand(len(pose), 3, 6)

    def measure(pose: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        cost, system = _match_terms(matches, camera, pose.to(rotation.dtype))
        if prior is None:
            return cost, system
        turn = _rotation_vector(pose[..., :3] @ prior.double().mT)
        pull = stiffness[:, None, None] * pad(torch.cat([turn_unknowns, turn[..., None]], -1), (0, 0, 0, 3))
        return cost + stiffness * turn.square().sum(-1), lambda: system() + pull

    cost, linearise = measure(pose)
    system, damping = linearise(), torch.full_like(cost, 1e-4)
    for left in reversed(range(iterations)):
        trial = _step(pose, system, damping)
        trial_cost, linearise = measure(trial)
        # The slack keeps rounding from deciding, once the cost has settled.
        better = trial_cost <= cost * (1 + 1e-6)
        pose = trial.where(better[:, None, None], pose)
        if left:
            system, cost = linearise().where(better[:, None, None], system), trial_cost.where(better, cost)
            damping = torch.where(better, damping / 3, damping * 30)
    return check_pose(matches, camera, pose[..., :3].to(rotation.dtype), pose[..., 3].to(rotation.dtype))


def by_coordinate(matches: Matches) -> Matches:
    """The same matches, stored coordinate by coordinate, so that every op runs along them."""
    return replace(matches, points=matches.points.mT.contiguous().mT, pixels=matches.pixels.mT.contiguous().mT)


def _match_terms(matches: Matches, camera: Tensor, pose: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    """The robust cost (B,) of poses (B, 3, 4), and a call for their normal equations [JᵀWJ | JᵀWr] (B, 6, 7).

    Both are double. The unknowns are a turn about the object's origin and a shift, both in the camera's axes.
    """
    turned = pose[..., :3] @ matches.points.mT
    scaled, depth = (camera @ (turned + pose[..., 3:])).split(2, 1)
    in_front, depth = depth.detach().sign().clamp(min=0), depth.abs().clamp(min=1e-6)
    pixels, tolerance = scaled / depth, matches.tolerance[:, None]
    residual = (pixels - matches.pixels.mT) / tolerance
    closeness = in_front / (1 + residual.square().sum(1, keepdim=True))

    def system() -> Tensor:
        # (B, 2, N) each: how the two residuals change with the point's x, y and z in the camera's frame.
        gain, (across, down, centre) = closeness / (depth * tolerance), camera[:, :2].split(1, 2)
        dx, dy, dz = across * gain, down * gain, (centre - pixels) * gain
        x, y, z = turned.split(1, 1)
        turn = [(a * q).addcmul_(b, p, value=-1) for a, b, p, q in ((y, z, dy, dz), (z, x, dz, dx), (x, y, dx, dy))]
        rows = torch.stack([*turn, dx, dy, dz, residual * closeness], 1)
        return ((rows[:, :6] * matches.weights[:, None, None]).flatten(2) @ rows.flatten(2).mT).double()

    return (matches.weights * (1 - closeness[:, 0])).sum(-1, dtype=torch.float64), system


def _step(pose: Tensor, system: Tensor, damping: Tensor) -> Tensor:
    """Poses (B, 3, 4) after one damped step."""
    hessian, gradient = system.split(6, -1)
    extra = hessian.diagonal(dim1=1, dim2=2) * damping[:, None].clamp(min=1e-6) + 1e-30
    change = -torch.linalg.solve_ex(hessian + extra.diag_embed(), gradient).result
    return torch.cat([rotation_matrix(change[:, :3, 0]) @ pose[..., :3], pose[..., 3:] + change[:, 3:]], -1)


def rotation_matrix(vector: Tensor) -> Tensor:
    """Rotation vectors (B, 3) to matrices (B, 3, 3)."""
    identity = torch.eye(3, dtype=vector.dtype, device=vector.device)
    skew = torch.linalg.cross(identity[None], vector[:, None])
    angle = (vector.square().sum(-1) + 1e-24).sqrt()[:, None, None]
    return identity + angle.sin() / angle * skew + 2 * ((angle / 2).sin() / angle).square() * skew @ skew


def _rotation_vector(matrix: Tensor) -> Tensor:
    """Rotation matrices (B, 3, 3) to vectors (B, 3)."""
    skew = (matrix - matrix.mT) / 2
    # The nudge avoids 0 / 0 at no turn, and gives an exact half turn an axis by which to leave it.
    axis = torch.stack([skew[:, 2, 1], skew[:, 0, 2], skew[:, 1, 0]], -1) + 1e-13
    sine = torch.linalg.vector_norm(axis, dim=-1, keepdim=True).clamp(min=1e-20)
    cosine = (matrix.diagonal(dim1=1, dim2=2).sum(-1, keepdim=True) - 1) / 2
    return axis * (torch.atan2(sine, cosine) / sine)
