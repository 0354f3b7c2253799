"""A mesh file as a trimesh scene: its limits, its side files, and the quirks of each format."""

import codecs
import importlib.util
import io
import logging
import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import trimesh
from PIL import Image

from mvdet.errors import MvdetError
from mvdet.io.files import check_size
from mvdet.io.mesh_gltf import place_textures, prepare_gltf
from mvdet.io.mesh_limits import MAX_BYTES_BY_KIND, MAX_MESH_BYTES, check_triangles, is_binary, stated_triangles
from mvdet.io.mesh_stl import load_text_stl

log = logging.getLogger(__name__)

_METRES = {b"$": 1, b"CENTI": 1e-2, b"MILLI": 1e-3, b"MICRO": 1e-6, b"INCH": 0.0254, b"FOOT": 0.3048}


def load_scene(path: Path) -> trimesh.Scene:
    kind = path.suffix.lower()[1:]
    check_size(path, MAX_BYTES_BY_KIND.get(kind, MAX_MESH_BYTES))
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if not data:
        raise ValueError("it is empty")
    if kind in ("step", "stp"):
        return _load_step(path, data)
    if kind in ("glb", "gltf"):
        data = prepare_gltf(path, data)
        return place_textures(trimesh.load_scene(io.BytesIO(data), kind, resolver=_SideFiles(path), process=False))
    if kind != "dae" and not is_binary(kind, data):
        data = data.replace(b"\r\n", b"\n")
        data = data.translate(bytes.maketrans(b"\r\t", b"\n "))
    check_triangles(path, stated_triangles(kind, data))
    if kind == "stl" and not is_binary(kind, data):
        return load_text_stl(data)
    if kind == "obj":  # trimesh passes over an indented line without a word
        data = re.sub(rb"\n +", b"\n", data)
    options: dict[str, Any] = {"split_objects": True, "split_groups": True} if kind == "obj" else {}
    # Processing merges vertices, which only STL needs: it repeats them for every face.
    return trimesh.load_scene(io.BytesIO(data), kind, resolver=_SideFiles(path), process=kind == "stl", **options)


def _load_step(path: Path, data: bytes) -> trimesh.Scene:
    if importlib.util.find_spec("cascadio") is None:
        raise MvdetError(f"{path}: STEP needs an extra: pip install 'mvdet[step]'")
    try:
        scene = trimesh.load_scene(io.BytesIO(data), "step", tol_linear=0.05, tol_angular=0.3, tol_relative=True)
    except FileNotFoundError:  # cascadio reports a failure by writing nothing
        raise ValueError("OpenCASCADE finds no solid or surface in it") from None
    return scene.apply_scale(1 / _step_unit(data))  # cascadio gives metres


def _step_unit(data: bytes) -> float:
    """Metres in the file's unit of length. A named unit comes first, since it is defined through an SI one."""
    if named := re.search(rb"CONVERSION_BASED_UNIT\s*\(\s*'(INCH|FOOT)", data, re.IGNORECASE):
        return _METRES[named[1].upper()]
    si = re.search(rb"SI_UNIT\s*\(\s*\.?(\w+|\$)\.?\s*,\s*\.METRE", data)
    return _METRES[si[1] if si else b"MILLI"]


class _SideFiles(trimesh.resolvers.FilePathResolver):
    """Finds materials and textures named by paths from another machine, and names those that are missing."""

    _NEARBY = ("*", "*/*", "../[Tt]extures/*", "../[Mm]aterials/[Tt]extures/*", "../[Ii]mages/*", "../[Mm]aps/*")

    def __init__(self, mesh: Path) -> None:
        super().__init__(str(mesh))
        self.mesh = mesh
        self.missing: set[str] = set()

    def get(self, name: str) -> bytes:
        # An MTL line may put options such as `-s 1 1 1` before the name.
        written = re.sub(r"^(-\w+(\s+([-+.\d]+|on|off)(?=\s))+\s+)+", "", name.strip()).strip('"').replace("\\", "/")
        for spelling in map(PurePosixPath, dict.fromkeys([written, unquote(written)])):
            if (file := self.mesh.parent / spelling).is_file():
                return self._read(file)
            for pattern in self._NEARBY:
                for file in sorted(self.mesh.parent.glob(pattern)):
                    if file.name.casefold() == spelling.name.casefold() and file.is_file():
                        return self._read(file)
        if written.lower().endswith(".bin"):
            raise MvdetError(f"{self.mesh}: its geometry, {written}, is missing; put it beside the mesh")
        if written not in self.missing:
            self.missing.add(written)
            log.warning("%s: %s is missing, so plain colour stands in; put it beside the mesh", self.mesh, written)
        raise FileNotFoundError(written)

    def _read(self, file: Path) -> bytes:
        check_size(file, MAX_MESH_BYTES)
        if file.suffix.lower() not in (".bin", ".mtl") or not file.stat().st_size:
            try:
                Image.open(file).close()
            except (OSError, Image.DecompressionBombError):  # trimesh would drop it without a word
                log.warning("%s: %s is damaged or too large, so plain colour stands in", self.mesh, file.name)
        return file.read_bytes().removeprefix(codecs.BOM_UTF8)
