"""Viewpoints: (azimuth, elevation, roll) in degrees, relative to the ray through the object's centre."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def view_to_rotation(view: Tensor) -> Tensor:
    """Viewpoints (..., 3) to object-to-camera rotations (..., 3, 3) of an object on the optical axis."""
    angles = torch.deg2rad(view)
    sin_a, sin_e, sin_r = angles.sin().unbind(-1)
    cos_a, cos_e, cos_r = angles.cos().unbind(-1)
    forward = -torch.stack([sin_a * cos_e, sin_e, cos_a * cos_e], -1)
    right = torch.stack([cos_a, torch.zeros_like(cos_a), -sin_a], -1)
    down = torch.linalg.cross(forward, right)
    cos_r, sin_r = cos_r[..., None], sin_r[..., None]
    return torch.stack([cos_r * right + sin_r * down, cos_r * down - sin_r * right, forward], -2)


def rotation_to_view(rotation: Tensor) -> Tensor:
    """The inverse of `view_to_rotation`: (..., 3, 3) to (..., 3). At the poles, the turn is all azimuth."""
    right, down, forward = rotation.unbind(-2)
    level = torch.hypot(forward[..., 0], forward[..., 2])
    at_pole = level < 1e-5
    azimuth = torch.where(
        at_pole, torch.atan2(-right[..., 2], right[..., 0]), torch.atan2(-forward[..., 0], -forward[..., 2])
    )
    roll = torch.where(at_pole, 0, torch.atan2(-right[..., 1], -down[..., 1]))
    degrees = torch.rad2deg(torch.stack([azimuth, torch.atan2(-forward[..., 1], level), roll], -1))
    # The second remainder folds the 360 that rounding makes of a tiny negative angle.
    return torch.cat([degrees[..., :1] % 360 % 360, degrees[..., 1:]], -1)


def ray_rotation(ray: Tensor) -> Tensor:
    """The shortest rotations (..., 3, 3) that take the optical axis to rays (..., 3) in front of the camera."""
    x, y, z = normalize(ray, dim=-1).unbind(-1)
    k = 1 / (1 + z)
    entries = [1 - k * x * x, -k * x * y, x, -k * x * y, 1 - k * y * y, y, -x, -y, z]
    return torch.stack(entries, -1).unflatten(-1, (3, 3))


def view_to_pose(view: Tensor, centre: Tensor) -> Tensor:
    """Rotations (..., 3, 3) of objects seen from `view` (..., 3), their centres at `centre` in the camera's frame."""
    return ray_rotation(centre) @ view_to_rotation(view)


def pose_to_view(rotation: Tensor, centre: Tensor) -> Tensor:
    """The inverse of `view_to_pose`."""
    return rotation_to_view(ray_rotation(centre).mT @ rotation)


def mirror_view(view: Tensor) -> Tensor:
    """The viewpoints (..., 3) that a left-right symmetric object shows in the mirrored picture."""
    return torch.stack([-view[..., 0] % 360, view[..., 1], -view[..., 2]], -1)


def rotation_angle(first: Tensor, second: Tensor) -> Tensor:
    """Degrees (...) between rotations (..., 3, 3), accurate near 0° and 180°."""
    relative = first @ second.mT
    sine = torch.linalg.matrix_norm(relative - relative.mT) / 8**0.5
    cosine = (relative.diagonal(dim1=-2, dim2=-1).sum(-1) - 1) / 2
    return torch.rad2deg(torch.atan2(sine, cosine))


def angle_gap[Angle: (Tensor, float)](first: Angle, second: Angle) -> Angle:
    """The signed difference of two angles in degrees, in -180..180."""
    return (first - second + 180) % 360 - 180
