"""Simple solids, and ways to colour, place and join them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mvdet.geometry.camera import box_corners
from mvdet.geometry.viewpoint import ray_rotation
from mvdet.io.mesh_record import Material, Mesh

Point = Sequence[float] | Tensor

_BOX_SIDES = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]


def _tensor(point: Point) -> Tensor:
    return torch.as_tensor(point, dtype=torch.float32)


def _triangles(quads: Tensor) -> Tensor:
    return quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


def placed(mesh: Mesh, centre: Point) -> Mesh:
    """The mesh with its origin moved to `centre`."""
    return replace(mesh, vertices=mesh.vertices + _tensor(centre))


def centred(mesh: Mesh) -> Mesh:
    """The mesh with the middle of its box at the origin."""
    low, high = mesh.bounds()
    return placed(mesh, -(low + high) / 2)


def painted(mesh: Mesh, material: Material, part: str = "whole") -> Mesh:
    """The mesh as one part of one material."""
    return replace(mesh, materials=(material,), face_materials=None, part_names=(part,), face_parts=None)


def box_mesh(size: Point) -> Mesh:
    """A box around the origin."""
    return Mesh(box_corners(_tensor(size)), _triangles(torch.tensor(_BOX_SIDES)))


def sheet(grid: Tensor) -> Mesh:
    """A smooth surface through a grid of points (rows, columns, 3). A row that is given twice makes a crease."""
    number = torch.arange(grid[..., 0].numel()).view(grid.shape[:2])
    quads = torch.stack([number[:-1, :-1], number[:-1, 1:], number[1:, 1:], number[1:, :-1]], -1)
    vertices, faces = grid.reshape(-1, 3), _triangles(quads.reshape(-1, 4))
    a, b, c = vertices[faces].unbind(1)
    areas = torch.linalg.cross(b - a, c - a)
    normals = torch.zeros_like(vertices).index_add(0, faces.flatten(), areas.repeat_interleave(3, 0)).view_as(grid)
    if torch.allclose(grid[:, 0], grid[:, -1], atol=1e-6):
        normals[:, 0] = normals[:, -1] = normals[:, 0] + normals[:, -1]
    return Mesh(vertices, faces[areas.norm(dim=1) > 1e-10], normalize(normals.view(-1, 3), dim=1))


def lathe(profile: Sequence[tuple[float, float]] | Tensor, sides: int = 16) -> Mesh:
    """A profile of (radius, z) points, turned about the Z axis."""
    radius, z = torch.as_tensor(profile, dtype=torch.float32).T[..., None]
    angle = (torch.arange(sides + 1) % sides + 0.5) * (2 * math.pi / sides)
    return sheet(torch.stack([radius * angle.cos(), radius * angle.sin(), z.expand(-1, sides + 1)], -1))


def cylinder(start: Point, end: Point, radius: float, taper: float = 1.0, sides: int = 12) -> Mesh:
    """A closed rod whose end is `taper` times as thick as its start. Under 6 sides, they are shaded flat."""
    axis = _tensor(end) - _tensor(start)
    sign = 1.0 if axis[2] >= 0 else -1.0
    length = sign * float(axis.norm())
    profile = [(0.0, 0.0), *[(radius, 0.0)] * 2, *[(radius * taper, length)] * 2, (0.0, length)]
    rod = lathe(profile[:: int(sign)], sides).moved(ray_rotation(sign * axis), _tensor(start))
    return rod if sides >= 6 else replace(rod, normals=None)


def ellipsoid(size: Point, squareness: float = 0.0) -> Mesh:
    """An ellipsoid around the origin, `size` across. As `squareness` nears 1, it swells into a rounded box."""
    angle = torch.linspace(0, math.pi, 11)
    ball = lathe(torch.stack([angle.sin().clamp(min=0), -angle.cos()], 1))
    power, radii = 2 / (1 - squareness), _tensor(size) / 2
    points = normalize(ball.vertices, p=power, dim=1)
    normals = normalize(points.sign() * points.abs() ** (power - 1) / radii, dim=1)
    return replace(ball, vertices=points * radii, normals=normals)


def torus(radius: float, thickness: float) -> Mesh:
    """A ring about the Z axis, whose tube has the radius `thickness`."""
    angle = torch.linspace(0, 2 * math.pi, 9)
    return lathe(torch.stack([radius - thickness * angle.cos(), -thickness * angle.sin()], 1), sides=24)


def join(meshes: Sequence[Mesh]) -> Mesh:
    """One mesh from many. Parts of the same name become one, as do materials that are the same object."""
    materials = {id(material): material for mesh in meshes for material in mesh.materials}
    names = list(dict.fromkeys(name for mesh in meshes for name in mesh.part_names))

    def renumbered(mesh: Mesh, labels: Tensor | None, own: Sequence, shared: list) -> Tensor:
        numbers = mesh.faces.new_tensor([shared.index(key) for key in own])
        return numbers[:1].expand(len(mesh.faces)) if labels is None else numbers[labels]

    def merged(name: str, width: int, default: float) -> Tensor | None:
        given = [getattr(mesh, name) for mesh in meshes]
        if all(values is None for values in given):
            return None
        blanks = [mesh.vertices.new_full((len(mesh.vertices), width), default) for mesh in meshes]
        return torch.cat([blank if values is None else values for values, blank in zip(given, blanks, strict=True)])

    starts = accumulate((len(mesh.vertices) for mesh in meshes), initial=0)
    return Mesh(
        vertices=torch.cat([mesh.vertices for mesh in meshes]),
        faces=torch.cat([mesh.faces + start for mesh, start in zip(meshes, starts, strict=False)]),
        normals=merged("normals", 3, 0),
        colours=merged("colours", 3, 1),
        uv=merged("uv", 2, 0),
        materials=tuple(materials.values()),
        face_materials=torch.cat(
            [renumbered(mesh, mesh.face_materials, [*map(id, mesh.materials)], [*materials]) for mesh in meshes]
        ),
        part_names=tuple(names),
        face_parts=torch.cat([renumbered(mesh, mesh.face_parts, mesh.part_names, names) for mesh in meshes]),
    )
