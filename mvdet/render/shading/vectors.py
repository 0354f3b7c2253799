"""Short vectors as lists of tensors. Without an axis to reduce over, a whole shader fuses into one pointwise kernel."""

from collections.abc import Sequence

from torch import Tensor

type Vector = Sequence[Tensor]

MIN_SQUARED_NORM = 1e-24
"""Below this, the gradient of a normalisation overflows float32."""


def dot(first: Vector, second: Vector) -> Tensor:
    total = first[0] * second[0]
    for index in range(1, len(first)):
        total = total.addcmul(first[index], second[index])
    return total


def cross(first: Vector, second: Vector) -> Vector:
    return [first[i] * second[j] - first[j] * second[i] for i, j in ((1, 2), (2, 0), (0, 1))]


def subtract(first: Vector, second: Vector) -> Vector:
    return [a - b for a, b in zip(first, second, strict=True)]


def scale(vector: Vector, factor: Tensor) -> Vector:
    return [component * factor for component in vector]


def add_scaled(vector: Vector, other: Vector, factor: Tensor) -> Vector:
    """`vector` + `other` * `factor`."""
    return [a.addcmul(b, factor) for a, b in zip(vector, other, strict=True)]


def normalize(vector: Vector) -> Vector:
    return scale(vector, dot(vector, vector).clamp(min=MIN_SQUARED_NORM).rsqrt())


def multiply_matrix(matrix: Vector, vector: Vector) -> Vector:
    """The product of a 3×3 `matrix`, given row by row as nine components, and `vector`."""
    return [dot(matrix[start : start + 3], vector) for start in (0, 3, 6)]


def interpolate(corners: Sequence[Vector], weights: Vector) -> Vector:
    """The sum of the vectors at `corners`, under one of `weights` each."""
    return [dot([corner[index] for corner in corners], weights) for index in range(len(corners[0]))]


def gather_rows(table: Tensor, rows: Tensor, start: int = 0, stop: int | None = None) -> Vector:
    """The columns `start` to `stop` of `table` (N, C) at `rows` (...), as one tensor (...) each."""
    return [table[:, column][rows] for column in range(start, table.shape[1] if stop is None else stop)]
