"""The time of one training step on the CPU, and of the whole `mvdet train` command: `python -m benchmarks.train`."""

import os
import statistics
import time
from argparse import ArgumentParser
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import trimesh
from pytorch_lightning import Callback

from benchmarks.commands import run_command
from benchmarks.random_dino import RandomDino
from benchmarks.timing import Row, limit_row, print_table
from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.data.photos import make_shot
from mvdet.detectors.dense.detector import DenseDetector
from mvdet.detectors.dense.harvest import Harvester
from mvdet.detectors.dense.train import fit_harvests
from mvdet.detectors.fitting import Run
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.settings import SearchSettings
from mvdet.io.photos import write_picture
from mvdet.io.records import Annotation
from mvdet.render.backdrops import Backdrops
from mvdet.render.shapes.builtin import make_shape

STEP_LIMIT_SECONDS = 0.35
COMMAND_LIMIT_SECONDS = 60
CPU_STEP_COUNT = 12
GPU_STEP_COUNT = 500
CLASS_KINDS = ("car", "chair", "car", "chair", "clutter")
MESHES_PER_CLASS = 14
BACKGROUND_COUNT = 32
TINY_BUDGET = (
    *(f"feature_maps.learned.{key}" for key in ("close_scenes=8", "wide_scenes=0", "steps=2", "width=16")),
    "feature_maps.learned.close.width=56",
    "feature_maps.learned.close.height=56",
    "mix.held_out=0",
)


class StepTimer(Callback):
    """Records when each interval of `trainer.log_every_n_steps` steps ends. Logging has then made a host sync."""

    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step % trainer.log_every_n_steps == 0:
            self.end_times.append(time.perf_counter())


def time_step(device: str = "cpu", settings: LearnedSettings | None = None) -> Row:
    """The median time of one step on a feature cache, Lightning's loop included, against the CPU's limit."""
    step_count, interval = (CPU_STEP_COUNT, 1) if device == "cpu" else (GPU_STEP_COUNT, 10)
    settings = (settings or LearnedSettings()).with_budget({"steps": step_count}, 1)
    classes = [f"class{label}" for label in range(len(CLASS_KINDS))]
    image = torch.randint(256, (3, 240, 320), dtype=torch.uint8)
    shot = make_shot(image, [Annotation(classes[0], (60, 40, 200, 160), azimuth=30)], [None], classes)
    mixture = Mixture(classes, {"real": [shot]}, device=device)
    extractor = RandomDino()
    extractor.fetch_weights()
    voter = LearnedVoter(extractor.dimensions, len(classes), settings.width, settings.dilations)
    detector = DenseDetector(classes, extractor, voter, SearchSettings()).to(device)
    harvester = Harvester(mixture, detector, None)
    timer = StepTimer()
    options = {"callbacks": [timer], "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    with TemporaryDirectory() as directory:
        run = Run(Path(directory), torch.device(device), options | {"log_every_n_steps": interval})
        fit_harvests(detector, harvester, [harvester(4, settings.close, 0, run.scratch)], settings, run)
    seconds = statistics.median(end - start for start, end in pairwise(timer.end_times)) / interval
    row = limit_row("one training step", f"{STEP_LIMIT_SECONDS} s", STEP_LIMIT_SECONDS / seconds, device=device)
    return row | {"seconds": seconds}


def time_command(device: str, step_count: int | None = None) -> list[Row]:
    """`mvdet train` on five classes, with random backbone weights. On the CPU it has a tiny budget and no target.

    A run with a small `step_count` has the same scenes as a full one, so it fills the compilation caches.
    """
    is_tiny = device == "cpu"
    with TemporaryDirectory() as directory:
        data_directory = Path(os.environ.get("MVDET_DATA", directory)).expanduser().resolve()
        has_data = not is_tiny and all((data_directory / name).is_dir() for name in ("cad", "backgrounds"))
        if not has_data:
            data_directory = Path(directory)
            _write_built_in_data(data_directory, *((2, 2) if is_tiny else (MESHES_PER_CLASS, BACKGROUND_COUNT)))
        arguments = [
            "train",
            f"data.cad={data_directory / 'cad'}",
            f"data.backgrounds={data_directory / 'backgrounds'}",
            f"plugins=[{Path(__file__).with_name('random_dino.py')}]",
            "features.name=random_dino",
            f"device={device}",
            *(TINY_BUDGET if is_tiny else ()),
        ]
        arguments += [f"trainer.max_steps={step_count}"] if step_count else []
        seconds = run_command(*arguments, f"out={directory}/model").seconds
    name = f"mvdet train, five classes of {'CAD models' if has_data else 'built-in shapes'}{', tiny' * is_tiny}"
    row = limit_row(name, f"{COMMAND_LIMIT_SECONDS} s", COMMAND_LIMIT_SECONDS / seconds, 0 if is_tiny else 1, device)
    return [row | {"seconds": seconds}]


def rows() -> list[Row]:
    return [time_step()]


def _write_built_in_data(directory: Path, meshes_per_class: int, background_count: int) -> None:
    """Write the directories `cad` and `backgrounds`."""
    for label, kind in enumerate(CLASS_KINDS):
        class_directory = directory / "cad" / f"{kind}{label}"
        class_directory.mkdir(parents=True)
        for seed in range(label * meshes_per_class, (label + 1) * meshes_per_class):
            mesh = make_shape(kind, seed)
            trimesh.Trimesh(mesh.vertices.numpy(), mesh.faces.numpy()).export(class_directory / f"{seed}.ply")
    (directory / "backgrounds").mkdir()
    for index, image in enumerate(Backdrops.generated(background_count).pictures):
        write_picture(directory / "backgrounds" / f"{index}.jpg", image)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    print_table([time_step(options.device), *time_command(options.device)])
