"""Finding mesh files, and loading one as a `Mesh`."""

import re
from pathlib import Path

from mvdet.errors import MvdetError
from mvdet.io.files import list_files, reading
from mvdet.io.mesh_record import Mesh
from mvdet.io.records import class_key

MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl", ".off", ".dae", ".step", ".stp")
_KINDS = "GLB, glTF, OBJ, PLY, STL, OFF, DAE or STEP"


def load_mesh(path: Path | str) -> Mesh:
    """Everything that the file shows, as one mesh in the file's own axes, origin and units."""
    from mvdet.io.mesh_files import load_scene  # trimesh is slow to import, and detection needs none of it
    from mvdet.io.mesh_scene import flatten

    path = Path(path).expanduser()
    if path.suffix.lower() not in MESH_SUFFIXES:
        raise MvdetError(f"{path}: not a kind of mesh that mvdet reads; export it as {_KINDS}")
    with reading(path, "a mesh"):
        return flatten(load_scene(path), path)


def find_meshes(path: Path | str, name: str | None = None) -> dict[str, list[Path]]:
    """Mesh files by class. Each sub-folder is a class, and so is each loose mesh, unless `name` joins those."""
    path = Path(path).expanduser()
    if path.is_file():
        return {name or path.stem: [path]}
    if not path.is_dir():
        raise MvdetError(f"{path}: no such mesh or folder; check data.cad")
    meshes = [file for file in list_files(path) if file.suffix.lower() in MESH_SUFFIXES]
    if not meshes:
        raise MvdetError(f"{path}: holds no meshes; give {_KINDS} files")
    # With no loose mesh for it to name, `name` can only mean them all: one folder per downloaded model.
    names_all = all(file.parent != path for file in meshes)
    classes: dict[str, list[Path]] = {}
    spellings: dict[str, str] = {}
    for file in meshes:
        loose = file.parent == path
        found = name if name and (loose or names_all) else file.stem if loose else file.relative_to(path).parts[0]
        classes.setdefault(spellings.setdefault(class_key(found), found.strip()), []).append(file)
    return dict(sorted(classes.items()))


def declared_up(path: Path | str) -> str | None:
    """The axis (`x`, `y` or `z`) that the file's format says is up, or None where it does not say."""
    suffix = Path(path).suffix.lower()
    if suffix == ".dae":
        with reading(path, "a mesh"), open(path, "rb") as file:
            match = re.search(rb"<up_axis>\s*([XYZ])_UP", file.read(2**16))
        return match[1].decode().lower() if match else "y"
    return "y" if suffix in (".glb", ".gltf") else None
