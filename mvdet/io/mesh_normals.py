"""Shading normals for each corner of each face."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from trimesh.grouping import unique_rows

CREASE_DEGREES = 35.0


def face_normals(vertices: NDArray, faces: NDArray) -> NDArray:
    """(F, 3), each as long as twice its face's area."""
    a, b, c = vertices[faces.T]
    return np.cross(b - a, c - a)


def unit(vectors: NDArray) -> NDArray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-300)


def split_by_normal(vertices: NDArray, faces: NDArray, given: NDArray | None) -> tuple[NDArray, NDArray, NDArray]:
    """Splits each vertex that needs more than one normal. Every normal lies on the side that its faces' winding says.

    `given` (V, 3) are the file's normals. Returns each new vertex's old index (N,), normals (N, 3) and faces (F, 3).
    """
    areas = face_normals(vertices, faces)
    corner_areas = areas.repeat(3, axis=0)
    if given is not None and (np.linalg.norm(given[faces.ravel()], axis=1) > 1e-6).all():
        groups, normals = faces.ravel(), unit(given)
    else:
        groups = _smooth_groups(vertices, faces, unit(areas))
        reference = np.zeros((groups.max() + 1, 3))
        reference[groups] = corner_areas
        aligned = np.where((reference[groups] * corner_areas).sum(1, keepdims=True) < 0, -corner_areas, corner_areas)
        normals = unit(np.stack([np.bincount(groups, axis) for axis in aligned.T], 1))
    flipped = (normals[groups] * corner_areas).sum(1) < 0
    keys = (faces.ravel() * len(normals) + groups) * 2 + flipped
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    signs = np.where(flipped[first], -1, 1)[:, None]
    return faces.ravel()[first], normals[groups[first]] * signs, inverse.reshape(-1, 3)


def _smooth_groups(vertices: NDArray, faces: NDArray, normals: NDArray) -> NDArray:
    """A label (3F,) that corners share if they lie at one point with no crease between, however they are wound."""
    _, welded = unique_rows((vertices - vertices.min(0)) / np.ptp(vertices, axis=0).max(), digits=6)
    points = welded[faces].ravel()
    corners = np.arange(len(points))
    ends = np.stack([corners, np.roll(corners.reshape(-1, 3), -1, axis=1).ravel()], 1)
    ends = np.take_along_axis(ends, points[ends].argsort(1), 1)
    edges = points[ends[:, 0]] * len(vertices) + points[ends[:, 1]]
    order = edges.argsort(kind="stable")
    shared = edges[order[:-1]] == edges[order[1:]]
    first, second = order[:-1][shared], order[1:][shared]
    smooth = np.abs((normals[first // 3] * normals[second // 3]).sum(1)) > np.cos(np.radians(CREASE_DEGREES))
    links = ends[first[smooth]].ravel(), ends[second[smooth]].ravel()
    graph = coo_array((np.ones(len(links[0]), bool), links), shape=(len(points), len(points)))
    return connected_components(graph, directed=False)[1].astype(np.int64)
