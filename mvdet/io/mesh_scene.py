"""A trimesh scene flattened into one `Mesh`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trimesh
from numpy.typing import NDArray
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.io.mesh_limits import check_triangles
from mvdet.io.mesh_materials import MaterialTable
from mvdet.io.mesh_normals import face_normals, split_by_normal, unit
from mvdet.io.mesh_record import Mesh


@dataclass(frozen=True)
class _Piece:
    """Faces of one material."""

    vertices: NDArray
    faces: NDArray
    normals: NDArray
    colours: NDArray
    uv: NDArray
    material: int

    def placed(self, matrix: NDArray) -> "_Piece":
        linear = matrix[:3, :3]
        return replace(
            self,
            vertices=self.vertices @ linear.T + matrix[:3, 3],
            faces=self.faces[:, ::-1] if np.linalg.det(linear) < 0 else self.faces,
            normals=unit(self.normals @ np.linalg.pinv(linear)),
        )


def flatten(scene: trimesh.Scene, path: Path) -> Mesh:
    nodes = [(node, *scene.graph[node]) for node in scene.graph.nodes_geometry]
    # A node scaled to nothing is how some tools hide it.
    nodes = [n for n in nodes if isinstance(scene.geometry.get(n[2]), trimesh.Trimesh) and n[1][:3, :3].any()]
    check_triangles(path, sum(len(scene.geometry[name].faces) for *_, name in nodes))
    table = MaterialTable(path)
    shapes = {name: _piece(scene.geometry[name], table) for name in dict.fromkeys(name for *_, name in nodes)}
    pieces, parts = [], []
    for node, matrix, name in nodes:
        if shape := shapes[name]:
            pieces.append(shape.placed(matrix))
            parts.append(_part_name(scene, node, scene.geometry[name], path))
    if not pieces:
        raise MvdetError(f"{path}: holds no triangles; export it as a surface, not as points or lines")

    def joined(field: str) -> Tensor:
        return torch.from_numpy(np.concatenate([getattr(piece, field) for piece in pieces], dtype=np.float32))

    def per_face(values: list[int]) -> Tensor:
        return torch.from_numpy(np.repeat(values, [len(piece.faces) for piece in pieces]))

    starts = np.cumsum([0, *(len(piece.vertices) for piece in pieces[:-1])])
    part_indices = {name: index for index, name in enumerate(dict.fromkeys(parts))}
    colours = joined("colours")
    return Mesh(
        vertices=joined("vertices"),
        faces=torch.from_numpy(np.concatenate([p.faces + start for p, start in zip(pieces, starts, strict=True)])),
        normals=joined("normals"),
        colours=None if bool((colours == 1).all()) else colours,
        uv=joined("uv") if any(material.texture is not None for material in table.materials) else None,
        materials=tuple(table.materials),
        face_materials=per_face([piece.material for piece in pieces]),
        part_names=tuple(part_indices) if len(part_indices) > 1 else ("whole",),
        face_parts=per_face([part_indices[name] for name in parts]),
        name=path.stem,
    )


def _piece(geometry: trimesh.Trimesh, table: MaterialTable) -> _Piece | None:
    """The geometry without its degenerate faces and unused vertices, or None if nothing is left."""
    vertices, faces = np.asarray(geometry.vertices), np.asarray(geometry.faces)
    visual: Any = geometry.visual
    if not len(faces):
        return None
    # The public property would make up normals that smooth over every crease.
    normals = geometry._cache["vertex_normals"]
    uv = getattr(visual, "uv", None)
    colours = None
    if visual.kind == "vertex":
        colours = visual.vertex_colors
    elif visual.kind == "texture":
        colours = visual.vertex_attributes.data.get("color")
    elif visual.kind == "face":
        colours, normals = visual.face_colors.repeat(3, axis=0), None
        vertices, faces = vertices[faces.ravel()], np.arange(faces.size).reshape(-1, 3)
    finite = np.isfinite(vertices).all(1)
    vertices = np.where(finite[:, None], vertices, vertices[finite.argmax()])
    faces = faces[finite[faces].all(1)]
    faces = faces[face_normals(vertices, faces).any(1)]
    if not len(faces):
        return None
    kept, normals, faces = split_by_normal(vertices, faces, normals)
    return _Piece(
        vertices=vertices[kept],
        faces=faces,
        normals=normals,
        colours=np.ones((len(kept), 3)) if colours is None else table.linear(np.asarray(colours)[kept]),
        uv=np.zeros((len(kept), 2)) if uv is None else np.nan_to_num(np.asarray(uv)[kept, :2]) * [1, -1] + [0, 1],
        material=table.add(getattr(visual, "material", None), uv is not None, colours is not None),
    )


def _part_name(scene: trimesh.Scene, node: str, geometry: trimesh.Trimesh, path: Path) -> str:
    """The file's name for a node or group, without what trimesh adds when it splits one by material."""
    if geometry.metadata.get("from_gltf_primitive"):
        return str(scene.graph.transforms.parents[node])
    if path.suffix.lower() == ".dae" and (first := re.sub(r"_\d+$", "", node)) in scene.geometry:
        return first
    material = getattr(geometry.visual, "material", None)
    return str(node).removesuffix(
        f"_{material.name}" if isinstance(material, trimesh.visual.material.SimpleMaterial) else ""
    )
