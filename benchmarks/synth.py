"""The command `mvdet synth`: labelled 640×480 scenes a second, and whether time and memory keep in proportion.

    python -m benchmarks.synth [CAD [BACKGROUNDS]]

Without arguments it uses built-in cars and chairs on generated backdrops. No peer runs here, so each ratio is to the
goal that the row names.
"""

import json
import sys
import tempfile
from pathlib import Path

import trimesh
from PIL import Image
from pycocotools import mask as coco

from benchmarks.commands import Usage, run_command
from benchmarks.render import make_case
from benchmarks.timing import Row, limit_row, print_table, require
from mvdet.render.shapes.builtin import make_shape

GOAL = 60
CUDA_GOAL = 1000
SMALL, LARGE = 200, 2000
CUDA_SCENE_COUNT = 8192
MIN_COMPILED_SCENE_COUNT = 3072
DECODED_IMAGE_COUNT = 100


def run_synth(count: int, *keys: str) -> Usage:
    """What the whole command takes, from a cold start to the published set."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "set")
        usage = run_command("synth", f"count={count}", f"out={out}", *keys)
        _check_dataset(out, count)
    return usage


def time_command(device: str, scene_count: int | None = None) -> list[Row]:
    """Time one `mvdet synth` on built-in shapes, from its first image file to its complete annotations.json."""
    default_count, goal = (SMALL, GOAL) if device == "cpu" else (CUDA_SCENE_COUNT, CUDA_GOAL)
    scene_count = scene_count or default_count
    with tempfile.TemporaryDirectory() as cad_directory, tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "set")
        keys = f"data.cad={_write_shapes(Path(cad_directory))}", f"device={device}", f"count={scene_count}"
        usage = run_command("synth", *keys, f"out={output_directory}")
        start_time = min(path.stat().st_mtime for path in output_directory.glob("images/*"))
        rate = scene_count / ((output_directory / "annotations.json").stat().st_mtime - start_time)
        _check_dataset(output_directory, scene_count)
    name = f"synth, 640×480 COCO: {rate:,.0f}/s loaded; {scene_count:,} in {usage.seconds:.0f} s"
    return [limit_row(name, f"{goal:,} a second", rate / goal, device=device)]


def _check_dataset(directory: Path, image_count: int) -> None:
    """Check the counts of the COCO dataset in `directory`, every mask against its box and area, and some JPEG files."""
    dataset = json.loads((directory / "annotations.json").read_bytes())
    images = dataset["images"]
    require(len(images) == len(list(directory.glob("images/*"))) == image_count, "images are missing")
    require(len(dataset["annotations"]) >= image_count, "annotations are missing")
    for annotation in dataset["annotations"]:
        mask = annotation["segmentation"]
        part_areas = [int(coco.area(part)) for part in annotation.get("parts", {}).values()] or [coco.area(mask)]
        name = f"annotation {annotation['id']}"
        require(coco.toBbox(mask).tolist() == annotation["bbox"], f"{name} has a box that is not its mask's")
        require(coco.area(mask) == annotation["area"] == sum(part_areas), f"{name} has an area that is not its masks'")
    for record in images[:: max(image_count // DECODED_IMAGE_COUNT, 1)]:
        with Image.open(directory / record["file_name"]) as image:
            require(image.size == (record["width"], record["height"]), f"{record['file_name']} has the wrong size")
            darkest, brightest = image.convert("L").getextrema()
            require(darkest < brightest, f"{record['file_name']} is blank")


def _write_shapes(folder: Path) -> Path:
    """Ten cars and ten chairs, with their parts."""
    for kind in ("car", "chair"):
        (folder / kind).mkdir()
        for seed in range(10):
            mesh = make_shape(kind, seed)
            faces = {name: mesh.faces[mesh.face_parts == part] for part, name in enumerate(mesh.part_names)}
            parts = {name: trimesh.Trimesh(mesh.vertices.numpy(), own.numpy()) for name, own in faces.items()}
            trimesh.Scene(parts).export(folder / kind / f"{seed}.glb")
    return folder


def rows(device: str = "cpu", cad: str | None = None, backgrounds: str | None = None) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"data.cad={cad or _write_shapes(Path(folder))}", f"device={device}"]
        keys += [f"data.backgrounds={backgrounds}"] if backgrounds else []
        make_case(1000, (16, 16)).render()  # compiles the renderer, if it is not cached
        (short, least), (long, most) = (run_synth(count, *keys) for count in (SMALL, LARGE))
    rate, overall, goal = (LARGE - SMALL) / (long - short), LARGE / long, f"{GOAL} a second"
    figures = [
        (f"synth, 640×480 COCO, once loaded: {rate:.0f} a second", goal, rate / GOAL, 1),
        (f"synth, {LARGE} scenes from a cold start: {overall:.0f} a second", goal, overall / GOAL, 1),
        (f"synth, time for {LARGE} scenes", f"10 × {SMALL}", 10 * short / long, 1),
        (f"synth, peak memory for {LARGE} scenes: {most / 1e9:.1f} GB", f"{SMALL} scenes", least / most, 0.9),
    ]
    return [limit_row(*row, device) for row in figures]


if __name__ == "__main__":
    print_table(rows("cpu", *sys.argv[1:]))
