"""A catalogue's meshes as BOP's models."""

import logging

import torch
from torch import Tensor

from mvdet.io.mesh_record import Mesh
from mvdet.io.meshes import find_meshes
from mvdet.io.records import class_key
from mvdet.io.writers.bop import BopModel
from mvdet.pipelines.synthesis.settings import MILLIMETRES, SynthSettings
from mvdet.render.catalogue import Catalogue
from mvdet.render.srgb import to_linear, to_srgb
from mvdet.render.textures import as_floats

log = logging.getLogger(__name__)

_IN_METRES = (".glb", ".gltf")


def bop_models(catalogue: Catalogue, settings: SynthSettings) -> list[BopModel]:
    """Each mesh in the frame and units that its class's poses are reported in."""
    shapes, scales = catalogue.shapes, _millimetres(catalogue, settings)
    models = []
    for mesh, label in zip(catalogue.meshes, shapes.labels.tolist(), strict=True):
        vertices = mesh.vertices @ shapes.axes[label] * shapes.radii[label] + shapes.centres[label]
        models.append(BopModel(mesh.name, catalogue.names[label], vertices, mesh.faces, _colours(mesh), scales[label]))
    return models


def _millimetres(catalogue: Catalogue, settings: SynthSettings) -> list[float]:
    """The length of each class's unit."""
    if settings.unit:
        return [MILLIMETRES[settings.unit]] * len(catalogue.names)
    files = find_meshes(settings.data.cad, settings.data.name) if settings.data.cad else {}
    gltf = {class_key(name) for name, paths in files.items() if all(p.suffix.lower() in _IN_METRES for p in paths)}
    metric = {name for name in catalogue.names if class_key(name) in gltf}
    if unknown := [name for name in catalogue.names if name not in metric]:
        across = float(2 * catalogue.shapes.radii[catalogue.names.index(unknown[0])])
        message = (
            "The unit of %s is taken to be millimetres, which makes %s %.4g mm across; if not, set unit=m, cm or in"
        )
        log.warning(message, ", ".join(unknown), unknown[0], across)
    return [MILLIMETRES["m" if name in metric else "mm"] for name in catalogue.names]


def _colours(mesh: Mesh) -> Tensor:
    """(V, 3) sRGB: materials and textures as they are at the vertices, since a BOP model has one texture at most."""
    colours = torch.ones_like(mesh.vertices)
    for number, material in enumerate(mesh.materials if mesh.face_materials is not None else mesh.materials[:1]):
        used = (mesh.faces if mesh.face_materials is None else mesh.faces[mesh.face_materials == number]).unique()
        colours[used] = material.colour[:3]
        if material.texture is not None and mesh.uv is not None:
            size = torch.tensor(material.texture.shape[:0:-1])
            x, y = ((mesh.uv[used] * size).floor().long() % size).T
            texels = material.texture[:3, y, x].T
            colours[used] *= to_linear(as_floats(texels, colours))
    return to_srgb((colours if mesh.colours is None else colours * mesh.colours).clamp(0, 1))
