"""An exact part's mesh as a model keeps it: as fine as a comparison can show, and as plain tensors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.textures import quantise

MOST_FACES = 20_000
CELLS = 80
"""Across the unit sphere. A part is compared about 70 pixels long, so finer detail would not show."""
TEXTURE_SIDE = 512
_PER_VERTEX = ("normals", "colours", "uv")


def simplified(mesh: Mesh) -> Mesh:
    """A normalised mesh with the vertices in each cell of a grid merged, if it has many faces."""
    if len(mesh.faces) <= MOST_FACES:
        return mesh
    place = _numbered((mesh.vertices * CELLS / 2).floor().long().unbind(1))
    # Vertices on either side of a crease or a texture's seam stay apart, though they move to one point.
    looks = [(x * steps).round().long() for x, steps in ((mesh.normals, 0.9), (mesh.uv, 8)) if x is not None]
    kind = _numbered([place, *(column for values in looks for column in values.unbind(1))])
    merged = {name: _means(x, kind) for name in _PER_VERTEX if (x := getattr(mesh, name)) is not None}
    if "normals" in merged:
        merged["normals"] = normalize(merged["normals"], dim=1)
    kept = (place[mesh.faces] != place[mesh.faces.roll(1, 1)]).all(1)
    return Mesh(
        _means(_means(mesh.vertices, place)[place], kind),
        kind[mesh.faces[kept]],
        materials=mesh.materials,
        face_materials=None if mesh.face_materials is None else mesh.face_materials[kept],
        **merged,  # type: ignore[arg-type]
    )


def _numbered(columns: Sequence[Tensor]) -> Tensor:
    """(V,) the same number, from 0, for rows that agree in all the columns."""
    numbers = torch.zeros_like(columns[0])
    for column in columns:
        numbers = (numbers * len(column) + column.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
    return numbers


def _means(values: Tensor, groups: Tensor) -> Tensor:
    counts = groups.bincount()
    return values.new_zeros(len(counts), values.shape[1]).index_add_(0, groups, values) / counts[:, None]


def mesh_tensors(mesh: Mesh) -> dict[str, Tensor]:
    tensors = {name: getattr(mesh, name) for name in ("vertices", "faces", "face_materials", *_PER_VERTEX)}
    tensors["paint"] = torch.stack([material.colour for material in mesh.materials])
    textures = {id(material.texture): material.texture for material in mesh.materials if material.texture is not None}
    tensors["texture_of"] = torch.tensor([[*textures, id(None)].index(id(m.texture)) for m in mesh.materials])
    for number, texture in enumerate(textures.values()):
        size = [min(side, TEXTURE_SIDE) for side in texture.shape[1:]]
        tensors[f"texture{number}"] = interpolate(quantise(texture)[None], size, mode="bilinear", antialias=True)[0]
    return {name: values for name, values in tensors.items() if values is not None}


def mesh_of(tensors: Mapping[str, Tensor]) -> Mesh:
    textures = (tensors.get(f"texture{number}") for number in tensors["texture_of"].tolist())
    materials = tuple(Material(colour, texture, 0) for colour, texture in zip(tensors["paint"], textures, strict=True))
    optional = {name: tensors.get(name) for name in ("face_materials", *_PER_VERTEX)}
    return Mesh(tensors["vertices"], tensors["faces"], materials=materials, **optional)  # type: ignore[arg-type]
