"""Arithmetic on lanes. A point or a colour is a tuple of three."""

from typing import Any

import numpy as np

from mvdet.render.constants import TINY
from mvdet.render.fused.lanes import Triple, Vector, absolute, gather, inlined, maximum, minimum, sqrt, where
from mvdet.render.srgb import LINEAR_KNEE, SRGB_KNEE


def _fit(function: Any, low: float, degree: int) -> tuple[float, ...]:
    """A polynomial close to `function` on low..1, highest power first."""
    points = low + (1 - low) * (1 + np.cos(np.linspace(0, np.pi, 32))) / 2
    return tuple(np.polyfit(points, function(points), degree).tolist())


# SIMD has square roots but no powers or angles. Each of these is within 1e-4 of the true curve.
_ENCODE = _fit(lambda fourth_root: 1.055 * fourth_root ** (4 / 2.4) - 0.055, LINEAR_KNEE**0.25, 4)
_DECODE = _fit(lambda srgb: ((srgb + 0.055) / 1.055) ** 2.4, SRGB_KNEE, 5)
_ARCTAN = _fit(np.arctan, 0, 5)


@inlined
def polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    total = x * coefficients[0] + coefficients[1]
    for power in range(2, len(coefficients)):
        total = total * x + coefficients[power]
    return total


@inlined
def clamp(x: Vector, low: Vector, high: Vector) -> Vector:
    """NaN becomes `low`."""
    return minimum(maximum(x, low), high)


@inlined
def to_srgb(linear: Vector) -> Vector:
    return clamp(where(linear <= LINEAR_KNEE, linear * 12.92, polynomial(sqrt(sqrt(linear)), _ENCODE)), 0.0, 1.0)


@inlined
def _decode(srgb: Vector) -> Vector:
    return where(srgb <= SRGB_KNEE, srgb * (1 / 12.92), polynomial(srgb, _DECODE))


@inlined
def to_linear(srgb: Triple) -> Triple:
    return _decode(srgb[0]), _decode(srgb[1]), _decode(srgb[2])


@inlined
def texel_at(texels: np.ndarray, rows: Vector) -> tuple[Triple, Vector]:
    """Linear colour and opacity."""
    packed = gather(texels, rows, 1)[0]
    srgb = scale((packed & 255, packed >> 8 & 255, packed >> 16 & 255), 1 / 255)
    return to_linear(srgb), (packed >> 24 & 255) * (1 / 255)


@inlined
def arctan2(y: Vector, x: Vector) -> Vector:
    rise, run = absolute(y), absolute(x)
    angle = polynomial(minimum(rise, run) / maximum(maximum(rise, run), TINY), _ARCTAN)
    angle = where(rise > run, np.pi / 2 - angle, angle)
    angle = where(x < 0.0, np.pi - angle, angle)
    return where(y < 0.0, 0.0 - angle, angle)


@inlined
def dot(a: Triple, b: Triple) -> Vector:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def cross(a: Triple, b: Triple) -> Triple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def subtract(a: Triple, b: Triple) -> Triple:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inlined
def multiply(a: Triple, b: Triple) -> Triple:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inlined
def scale(a: Triple, factor: Vector) -> Triple:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inlined
def add_scaled(a: Triple, b: Triple, factor: Vector) -> Triple:
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor


@inlined
def choose(flags: Vector, a: Triple, b: Triple) -> Triple:
    return where(flags, a[0], b[0]), where(flags, a[1], b[1]), where(flags, a[2], b[2])


@inlined
def unit(a: Triple) -> Triple:
    return scale(a, 1.0 / sqrt(dot(a, a) + TINY))


@inlined
def row(matrix: np.ndarray, number: int) -> Triple:
    return matrix[number, 0], matrix[number, 1], matrix[number, 2]


@inlined
def apply(matrix: np.ndarray, a: Triple) -> Triple:
    """The first three columns of a matrix, times `a`."""
    return dot(row(matrix, 0), a), dot(row(matrix, 1), a), dot(row(matrix, 2), a)
