"""How large a mesh may be, and how large a file says that it is."""

import re
from pathlib import Path

from mvdet.errors import MvdetError

MAX_TRIANGLES = 5_000_000
MAX_MESH_BYTES = 512 * 2**20
MAX_BYTES_BY_KIND = {"step": 256 * 2**20, "stp": 256 * 2**20, "stl": 768 * 2**20}
"""STL as text takes up to 400 bytes for a triangle."""


def check_triangles(path: Path, count: int) -> None:
    if count > MAX_TRIANGLES:
        raise MvdetError(f"{path}: {count:,} triangles is past the limit of {MAX_TRIANGLES:,}; decimate the mesh")


def stated_triangles(kind: str, data: bytes) -> int:
    """The least count, without parsing the geometry. Instances, and quads outside OBJ, are checked after parsing."""
    if kind == "obj":
        runs = (match[0] for match in re.finditer(rb"\nf [^\n#]*(?:\nf [^\n#]*){0,9999}", data))
        return sum(len(run.split()) - 3 * run.count(b"\n") for run in runs)
    if kind == "stl":
        return int.from_bytes(data[80:84], "little") if is_binary(kind, data) else data.count(b"endfacet")
    if kind == "dae":
        return sum(map(int, re.findall(rb'<(?:triangles|polylist|polygons)\s[^>]*count="(\d+)"', data)))
    header = re.search(rb"element\s+face\s+(\d+)" if kind == "ply" else rb"OFF\s*\d+\s+(\d+)", data[: 2**16])
    return int(header[1]) if header else 0


def is_binary(kind: str, data: bytes) -> bool:
    """Of the formats that may be either. A binary STL may well begin with "solid"."""
    if kind == "stl":
        return len(data) == 84 + 50 * int.from_bytes(data[80:84], "little")
    return kind == "ply" and not re.search(rb"format\s+ascii", data[:1024])
