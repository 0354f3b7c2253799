"""The poses that put three points on three rays, in closed form.

Inside this file the short axes (corner, coordinate, solution) come first, so that every op runs along the batch.
"""

import torch
from torch import Tensor

_MAX_SIDE_ERROR = 1e-4
"""A root is a solution if it rebuilds the triangle's squared sides to this share of their sum."""


def solve_p3p(points: Tensor, rays: Tensor, limit: int = 4) -> tuple[Tensor, Tensor, Tensor]:
    """Poses that put object points (..., 3, 3) on rays (..., 3, 3) from the camera; one point or ray a row.

    Rays may have any length. Returns rotations (..., 4, 3, 3), translations (..., 4, 3) and valid (..., 4).
    An unused slot holds the identity and a zero translation. Collinear points have no valid pose. Few triples have
    more than two, so a lower `limit` on the slots saves work at little loss.
    """
    batch = points.shape[:-2]
    corners = points.reshape(-1, 3, 3).permute(1, 2, 0).contiguous()
    directions = rays.reshape(-1, 3, 3).permute(1, 2, 0).contiguous().double()
    directions = directions * directions.square().sum(1, keepdim=True).rsqrt()
    depths, valid = _depths(_squared_sides(corners.double()), _squared_sides(directions))
    # Move the solutions to the first slots, and the other roots to a spare one.
    rank = valid.cumsum(0)
    slots = ((rank - 5) * valid + 4).expand(3, -1, -1)
    depths = corners.new_zeros(3, 5, corners.shape[-1]).scatter_(1, slots, depths.to(points.dtype))[:, :limit]
    valid = torch.arange(limit, device=points.device)[:, None] < rank[-1]

    seen = depths[:, None] * directions.to(points.dtype)[:, :, None]
    object_axes, object_sine = _triangle_axes(corners)
    camera_axes, _ = _triangle_axes(seen)
    rotation = camera_axes[0][:, None] * object_axes[0][:, None]
    for camera_axis, object_axis in zip(camera_axes[1:], object_axes[1:], strict=True):
        rotation = rotation.addcmul_(camera_axis[:, None], object_axis[:, None])
    translation = seen[0] - (rotation * corners[0][:, None]).sum(1)

    valid = valid & (object_sine > 1e-3) & translation.sum(0).isfinite()
    identity = torch.eye(3, dtype=points.dtype, device=points.device)[..., None, None]
    rotation = rotation.nan_to_num_(0, 0, 0).lerp_(identity, (~valid).to(points.dtype))
    translation = translation.nan_to_num(0, 0, 0) * valid
    return (
        rotation.permute(3, 2, 0, 1).reshape(*batch, limit, 3, 3),
        translation.permute(2, 1, 0).reshape(*batch, limit, 3),
        valid.T.reshape(*batch, limit),
    )


def _squared_sides(corners: Tensor) -> Tensor:
    """(3, M) for the sides 0-1, 1-2 and 2-0 of triangles (3, 3, M)."""
    return (corners - corners.roll(-1, 0)).square().sum(1)


def _depths(sides: Tensor, chords: Tensor) -> tuple[Tensor, Tensor]:
    """Distances (3, 4, M) along unit rays, and which (4, M) are solutions, from the squared sides and ray gaps (3, M).

    The law of cosines reads side = (d_i - d_j)² + chord d_i d_j. With d_1 = (1 + x) d_0 and d_2 = (1 + y) d_0 it
    becomes a quartic in x. Unlike the usual form in cosines and depth ratios, which all tend to 1 for a distant
    object, this one does not cancel.
    """
    m01, m12, m20 = chords
    a, b = sides[2] / sides[0], sides[1] / sides[0]
    # With q = x² + m01 x + m01, side 2-0 gives y² + m20 y + m20 = a q, and side 1-2 then gives y = n(x) / l(x).
    n2, n1 = b - a - 1, (b - a) * m01 - m12
    n0, l1, l0 = n1 + m20, m12 - 2, m12 - m20
    # Completing the square, (y + h)² = s(x), and so (n + h l)² = s l².
    h = m20 / 2
    n1, n0 = n1 + h * l1, n0 + h * l0
    s1 = a * m01
    s0 = s1 + h * h - m20
    k2, k1, k0 = l1 * l1, 2 * l1 * l0, l0 * l0
    lead = n2 * n2 - a * k2
    x = _quartic_roots(
        (2 * n2 * n1 - a * k1 - s1 * k2) / lead,
        (n1 * n1 + 2 * n2 * n0 - a * k0 - s1 * k1 - s0 * k2) / lead,
        (2 * n1 * n0 - s1 * k0 - s0 * k1) / lead,
        (n0 * n0 - s0 * k0) / lead,
    )

    # Only the sign of y + h is taken from n / l. In a symmetric view l vanishes on a double root, whose two copies
    # lie side by side and stand for the two signs.
    line = l0.addcmul(l1, x)
    alternate = torch.arange(4, device=x.device)[:, None] % 2 - 0.5
    sign = torch.where(line * line < 1e-11 * m01, alternate, n0.addcmul(n1.addcmul(n2, x), x) * line)
    y = s0.addcmul(s1.addcmul(a, x), x).clamp(min=1e-300).sqrt().copysign(sign) - h
    second, third = 1 + x, 1 + y
    q = (x * x).addcmul(m01, second)
    error = (x - y).square().addcmul(m12 * second, third).addcmul(-b, q).abs()
    error = error + (y * y).addcmul(m20, third).addcmul(-a, q).abs()
    valid = (error < _MAX_SIDE_ERROR * (1 + a + b) * q) & (torch.minimum(second, third) > 0)
    first = (sides[0] / q).sqrt()
    return torch.stack([first, first * second, first * third]), valid


def _quartic_roots(b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
    """Real parts (4, M), ascending, of the roots of x⁴ + b x³ + c x² + d x + e, by Ferrari's method.

    Rounding can turn a double root into a complex pair, so it is left to the caller to test them.
    """
    shift = b / 4
    square = shift * shift
    p = c - 6 * square
    q = d + shift * (8 * square - 2 * c)
    r = e - shift * d + square * (c - 3 * square)
    # The shifted quartic u⁴ + p u² + q u + r is (u² + w u + mean - gap)(u² - w u + mean + gap), where w² = z.
    z = _largest_cubic_root(2 * p, p * p - 4 * r, -q * q).clamp(min=1e-300)
    mean = (p + z) / 2
    gap = (mean * mean - r).clamp(min=1e-300).sqrt().copysign(q)
    # Of the two ways to get w, take the one that does not cancel.
    direct, half = z > gap.abs(), q / 2
    w = torch.where(direct, z.sqrt(), (half / gap).abs())
    gap = torch.where(direct, half / w, gap)
    middle = torch.stack([-w, w]) / 2 - shift
    spread = (z / 4 - mean + torch.stack([gap, -gap])).clamp(min=1e-300).sqrt()
    return torch.stack([middle - spread, middle + spread], 1).flatten(0, 1)


def _largest_cubic_root(b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """The largest real root of z³ + b z² + c z + d."""
    shift = b / 3
    p = shift * shift - c / 3
    q = shift * (c / 2 - shift * shift) - d / 2
    discriminant = q * q - p * p * p
    root = discriminant.abs().sqrt()
    cube_root = ((q.abs() + root).clamp(min=1e-300).log() / 3).exp().copysign(q)
    of_three = 2 * p.abs().sqrt() * (torch.atan2(root, q) / 3).cos()
    return torch.where(discriminant > 0, cube_root + p / cube_root, of_three) - shift


def _triangle_axes(corners: Tensor) -> tuple[list[Tensor], Tensor]:
    """Three orthonormal axes (3, ...) fixed to triangles (3, 3, ...), and the sine (...) of the angle at corner 0."""
    along, other = corners[1:] - corners[0]
    along = along * along.square().sum(0).rsqrt()
    across = other.addcmul(along, (along * other).sum(0), value=-1)
    height = across.square().sum(0).sqrt()
    across = across / height
    a, b = along.unbind(), across.unbind()
    normal = torch.stack([(a[i - 2] * b[i - 1]).addcmul_(a[i - 1], b[i - 2], value=-1) for i in range(3)])
    return [along, across, normal], height * other.square().sum(0).rsqrt()
