"""What trimesh would pass over in a glTF file, restated in terms that it reads."""

import importlib.util
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from mvdet.errors import MvdetError
from mvdet.io.mesh_limits import check_triangles

_GLASS_CLARITY = 0.7
"""The share of light that fully transmissive glass lets through; the rest stands for its reflections."""
_RAW_UV = "_MVDET_UV"
"""trimesh hands over an attribute whose name starts with an underscore just as it is stored."""
_FULL_SCALE = {5120: 127, 5121: 255, 5122: 32767, 5123: 65535}
"""Of a normalised integer, by `componentType`."""


def prepare_gltf(path: Path, data: bytes) -> bytes:
    """The file, checked and restated. Give the scene that is loaded from it to `place_textures`."""
    is_binary = data.startswith(b"glTF")
    end = 20 + int.from_bytes(data[12:16], "little") if is_binary else len(data)
    header = json.loads(data[20 if is_binary else 0 : end])
    meshes = header.get("meshes", [])
    _check(path, header, [primitive for mesh in meshes for primitive in mesh["primitives"]])
    for node in header.get("nodes", ()):
        if "mesh" in node and not node.get("name") and meshes[node["mesh"]].get("name"):
            node["name"] = meshes[node["mesh"]]["name"]
    for material in header.get("materials", ()):
        if clear := material.get("extensions", {}).get("KHR_materials_transmission", {}).get("transmissionFactor"):
            colour = material.setdefault("pbrMetallicRoughness", {}).setdefault("baseColorFactor", [1.0] * 4)
            colour[3], material["alphaMode"] = min(colour[3], 1 - _GLASS_CLARITY * clear), "BLEND"
    for mesh in meshes:
        placings = (_take_uv(header, primitive) for primitive in mesh["primitives"])
        mesh["extras"] = {"placings": dict(filter(None, placings))}  # trimesh keeps extras as metadata
    text = json.dumps(header).encode()
    if not is_binary:
        return text
    text += b" " * (-len(text) % 4)
    return data[:8] + struct.pack("<II4s", 20 + len(text) + len(data) - end, len(text), b"JSON") + text + data[end:]


def _check(path: Path, header: dict[str, Any], primitives: list[dict[str, Any]]) -> None:
    required = " ".join(header.get("extensionsRequired", ()))
    if "meshopt" in required:
        raise MvdetError(f"{path}: its geometry is compressed with meshopt; export it without compression")
    if "draco" in required and importlib.util.find_spec("DracoPy") is None:
        raise MvdetError(f"{path}: Draco compression needs an extra: pip install 'mvdet[draco]'")
    counts = [accessor["count"] for accessor in header.get("accessors", ())]
    corners = sum(counts[p.get("indices", p["attributes"].get("POSITION", 0))] for p in primitives)
    # An accessor with no data is filled with zeros, however many it claims.
    check_triangles(path, max([corners, *counts]) // 3)


def _take_uv(header: dict[str, Any], primitive: dict[str, Any]) -> tuple[str, list[list[float]]] | None:
    """Renames the set of UVs that the colour texture uses. Returns that name, and their transform (2, 3)."""
    material = header["materials"][primitive["material"]] if "material" in primitive else {}
    texture = material.get("pbrMetallicRoughness", {}).get("baseColorTexture", {})
    transform = texture.get("extensions", {}).get("KHR_texture_transform", {})
    attributes = primitive["attributes"]
    index = attributes.get(f"TEXCOORD_{transform.get('texCoord', texture.get('texCoord', 0))}")
    if not texture or index is None:
        return None
    accessor, angle = header["accessors"][index], transform.get("rotation", 0)
    unit = _FULL_SCALE[accessor["componentType"]] if accessor.get("normalized") else 1
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    name = f"{_RAW_UV}_{primitive['material']}_{index}"
    attributes[name] = index
    return name, np.c_[turn * transform.get("scale", 1) / unit, transform.get("offset", [0, 0])].tolist()


def place_textures(scene: trimesh.Scene) -> trimesh.Scene:
    for geometry in scene.geometry.values():
        attributes = geometry.vertex_attributes if isinstance(geometry, trimesh.Trimesh) else {}
        for name in attributes.keys() & geometry.metadata.get("placings", {}).keys():
            matrix = np.array(geometry.metadata["placings"][name])
            uv = attributes[name] @ matrix[:, :2].T + matrix[:, 2]
            geometry.visual.uv = uv * [1, -1] + [0, 1]  # trimesh's v runs upward
    return scene
