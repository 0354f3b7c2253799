"""`mvdet synth` on a huge mesh and on many meshes: `python -m benchmarks.scaling`.

Each run is the whole command, which loads the catalogue and renders it with the `SceneMaker`, as `mvdet train` does.
No peer runs here, so each ratio is to the limit that the row names. `benchmarks.synth` varies the count of scenes.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import trimesh
from PIL import Image

from benchmarks.commands import MEMORY, Usage
from benchmarks.render import make_ring
from benchmarks.synth import run_synth
from benchmarks.timing import Row, limit_row, print_table

TRIANGLES = 2_000_000
FORMATS = ("obj", "stl", "ply", "glb")
FEW, MANY = 10, 100


def write_ring(path: Path, triangles: int) -> None:
    """Without normals, which the reader must then work out."""
    ring = make_ring(triangles)
    if path.suffix == ".obj":  # several times faster than trimesh's writer
        lines = "v %.6f %.6f %.6f\n" * len(ring.vertices) + "f %d %d %d\n" * len(ring.faces)
        path.write_text(lines % (*ring.vertices.flatten().tolist(), *(ring.faces + 1).flatten().tolist()))
    else:
        trimesh.Trimesh(ring.vertices.numpy(), ring.faces.numpy(), process=False).export(path)


def _run(folder: Path, name: str, count: int, triangles: int) -> Usage:
    """A few scenes of one class, which has `count` meshes in files like `name`."""
    meshes = folder / f"{count}-{name}" / "ring"
    meshes.mkdir(parents=True)
    for number in range(count):
        write_ring(meshes / f"{number}-{name}", triangles + 100 * number)
    return run_synth(4, f"data.cad={meshes.parent}", f"data.backgrounds={folder / 'photo.jpg'}", "device=cpu")


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Image.fromarray(np.full((480, 640, 3), 128, np.uint8)).save(Path(folder, "photo.jpg"))
        run = partial(_run, Path(folder))
        with ThreadPoolExecutor(min(torch.get_num_threads(), 2)) as pool:  # only their memory counts
            huge = list(pool.map(lambda suffix: run(f"ring.{suffix}", 1, TRIANGLES), FORMATS))
        few, many = (run("ring.glb", count, 5000).seconds for count in (FEW, MANY))
    sizes = [
        limit_row(f"synth, {TRIANGLES:,} triangles as {suffix}: {peak / 1e9:.1f} GB", "4 GB", MEMORY / peak)
        for suffix, (_, peak) in zip(FORMATS, huge, strict=True)
    ]
    return [*sizes, limit_row(f"synth, time for {MANY} meshes: {many:.1f} s", f"10 × {FEW} meshes", 10 * few / many)]


if __name__ == "__main__":
    print_table(rows())
