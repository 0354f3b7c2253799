"""Many meshes packed into flat tables, so that one call can render any mix of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from mvdet.errors import MvdetError
from mvdet.io.mesh_record import Mesh
from mvdet.render.constants import FACE_MASK, OPAQUE
from mvdet.render.textures import pack_textures, quantise


@dataclass(frozen=True)
class MeshBank:
    """N meshes with at most M materials each. Rows are padded to 4 or 8 values, which a CPU loads at once."""

    vertices: Tensor
    """(V, 8) position, normal (zero for flat shading) and uv"""
    tints: Tensor
    """(V, 4) linear vertex colours"""
    faces: Tensor
    """(F, 4) int32: three rows of `vertices`, and the material"""
    parts: Tensor
    """(F,) int32"""
    spans: Tensor
    """(N, 2) int64: each mesh's first face and its number of faces"""
    bounds: Tensor
    """(N, 2, 3) the lowest and the highest corner"""
    colours: Tensor
    """(N, M, 4) linear RGBA"""
    gloss: Tensor
    """(N, M)"""
    textures: Tensor
    """(N, M, 4) int32: the finest and the coarsest row of `levels`, and whether the texture has opacity"""
    levels: Tensor
    """(mipmap levels, 4) int32: first texel, width and height. Level 0 is one white texel."""
    texels: Tensor
    """(T, 4) uint8 sRGB and opacity"""
    exact_texels: Tensor
    """`texels` before rounding, if any texture was given as floats; else the same tensor"""
    diagonals: Tensor
    """(N,) the length of the diagonal of `bounds`"""
    max_face_count: int
    """Of one mesh. This and the flags are kept on the host, so that rendering reads nothing back from a GPU."""
    has_transparent_material: bool
    has_transparent_texel: bool

    @classmethod
    def pack(cls, meshes: Sequence[Mesh]) -> "MeshBank":
        """Pack meshes, on the device and in the dtype of their vertices. Gradients flow back to their tensors."""
        if not meshes:
            raise MvdetError("There are no meshes to render: give at least one.")
        for mesh in meshes:
            _check(mesh)
        meshes = [_without_needles(mesh) for mesh in meshes]
        like = meshes[0].vertices
        counts = torch.tensor([(len(mesh.vertices), len(mesh.faces)) for mesh in meshes])
        starts = counts.cumsum(0) - counts
        faces = [
            torch.column_stack([mesh.faces + first, _per_face(mesh, mesh.face_materials)]).int()
            for mesh, first in zip(meshes, starts[:, 0].tolist(), strict=True)
        ]
        colours = [torch.stack([material.colour.to(like) for material in mesh.materials]) for mesh in meshes]
        gloss = [like.new_tensor([material.gloss for material in mesh.materials]) for mesh in meshes]
        textures, levels, texels = pack_textures(meshes, like)
        bounds = torch.stack([torch.stack(mesh.bounds()).detach().to(like) for mesh in meshes])
        return cls(
            vertices=torch.cat([_vertex_rows(mesh).to(like) for mesh in meshes]),
            tints=pad(torch.cat([_per_vertex(mesh, mesh.colours, 3, 1).to(like) for mesh in meshes]), (0, 1)),
            faces=torch.cat(faces),
            parts=torch.cat([_per_face(mesh, mesh.face_parts) for mesh in meshes]).int(),
            spans=torch.stack([starts[:, 1], counts[:, 1]], 1).to(like.device),
            bounds=bounds,
            colours=pad_sequence(colours, batch_first=True, padding_value=1),
            gloss=pad_sequence(gloss, batch_first=True),
            textures=textures,
            levels=levels,
            texels=quantise(texels),
            exact_texels=texels,
            diagonals=(bounds[:, 1] - bounds[:, 0]).norm(dim=1),
            max_face_count=int(counts[:, 1].max()),
            has_transparent_material=bool((torch.cat(colours)[:, 3] < OPAQUE).any()),
            has_transparent_texel=bool(textures[..., 2].any()),
        )

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def max_materials(self) -> int:
        """The most materials that any one mesh has."""
        return self.colours.shape[1]

    @property
    def device(self) -> torch.device:
        return self.vertices.device

    def to(self, device: torch.device | str) -> "MeshBank":
        """The same bank on another device."""
        tables = {name: table for name, table in vars(self).items() if isinstance(table, Tensor)}
        moved = {id(table): table.to(device) for table in tables.values()}
        return replace(self, **{name: moved[id(table)] for name, table in tables.items()})  # type: ignore[arg-type]


def _check(mesh: Mesh) -> None:
    """The kernels trust every index, so none may point outside its table."""
    name = f"Mesh '{mesh.name}'" if mesh.name else "A mesh"
    if not len(mesh.faces):
        raise MvdetError(f"{name} has no faces: give a surface, not points or lines.")
    if len(mesh.faces) > FACE_MASK:
        raise MvdetError(f"{name} has {len(mesh.faces):,} faces, and the limit is {FACE_MASK:,}: decimate it.")
    if not mesh.vertices.isfinite().all():
        raise MvdetError(f"{name} has vertices that are not finite: remove them.")
    for what, rows, table in [
        ("vertices", mesh.faces, mesh.vertices),
        ("materials", _per_face(mesh, mesh.face_materials), mesh.materials),
        ("parts", _per_face(mesh, mesh.face_parts), mesh.part_names),
    ]:
        if len(rows) != len(mesh.faces) or rows.min() < 0 or rows.max() >= len(table):
            raise MvdetError(f"{name} has {len(table)} {what}, but its faces name others: correct the indices.")


def _without_needles(mesh: Mesh) -> Mesh:
    """Faces of no area are dropped: rounding would have them cover stray pixels."""
    corners = mesh.vertices.detach()[mesh.faces]
    edges = corners - corners.roll(1, 1)
    kept = torch.linalg.cross(edges[:, 0], edges[:, 1]).norm(dim=1) > 1e-6 * edges.square().sum(2).amax(1)
    materials, parts = (_per_face(mesh, values)[kept] for values in (mesh.face_materials, mesh.face_parts))
    return replace(mesh, faces=mesh.faces[kept], face_materials=materials, face_parts=parts)


def _per_face(mesh: Mesh, values: Tensor | None) -> Tensor:
    return mesh.faces.new_zeros(len(mesh.faces)) if values is None else values


def _per_vertex(mesh: Mesh, values: Tensor | None, width: int, default: float) -> Tensor:
    shape = (len(mesh.vertices), width)
    if values is not None and values.shape != shape:
        raise MvdetError(f"Mesh '{mesh.name}' has vertex data of shape {tuple(values.shape)}: it must be {shape}.")
    return mesh.vertices.new_full(shape, default) if values is None else values.nan_to_num(default, default, default)


def _vertex_rows(mesh: Mesh) -> Tensor:
    return torch.cat([mesh.vertices, _per_vertex(mesh, mesh.normals, 3, 0), _per_vertex(mesh, mesh.uv, 2, 0)], 1)
