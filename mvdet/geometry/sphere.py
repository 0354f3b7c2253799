"""Directions spread over the sphere, and the points of a shape that reach farthest along them."""

import math

import torch
from torch import Tensor


def spread_directions(count: int) -> Tensor:
    """(count, 3) unit vectors on a Fibonacci spiral."""
    steps = torch.arange(count) + 0.5
    height, turn = 1 - 2 * steps / count, steps * math.pi * (3 - 5**0.5)
    ring = (1 - height**2).sqrt()
    return torch.stack([ring * turn.sin(), height, ring * turn.cos()], -1)


def extreme_points(points: Tensor, count: int = 192) -> Tensor:
    """(count, 3) of the points (N, 3): enough of the convex hull to give the box of any projection."""
    directions = spread_directions(count).to(points)
    return points[torch.cat([(some @ points.T).argmax(1) for some in directions.split(16)])]
