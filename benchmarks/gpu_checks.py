"""Each stage and each training recipe on a device, against the CPU."""

import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.stages import CATALOGUE, TOLERANCES, Call, Load, gap, harvest_codebook, scene_maker
from benchmarks.timing import require
from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.data.scenes import SceneShots
from mvdet.detectors.dense.settings import DenseSettings
from mvdet.detectors.fitting import Run
from mvdet.detectors.storage import save_detector
from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.settings import FeatureMapSettings
from mvdet.features.build import FeatureSettings
from mvdet.pipelines.finder import Finder
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.pipelines.training.methods import fit_method
from mvdet.utils.compilation import set_compilation

DEVICE_TESTS = ("tests/devices", "tests/render/test_renderer.py", "tests/render/test_instances.py")
"""The tests that take the `device` fixture."""


def build_checks(device: str) -> dict[str, Callable[[], str]]:
    """By name. Each returns a line of text, or raises."""
    return {
        **{stage.__name__: partial(check_stage, stage, device) for stage in TOLERANCES},
        **{f"train_{name}": partial(check_recipe, settings, device) for name, settings in build_recipes().items()},
    }


def run_device_tests() -> str:
    """pytest's summary line."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", "3", *DEVICE_TESTS]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout.splitlines()[-1]


@set_compilation(False)
def check_stage(stage: Callable[[Load], Call], device: str) -> str:
    load = Load(device, 2, 64) if device == "cpu" else Load(device, 4 if stage is harvest_codebook else 16, 256)
    error = gap(stage(load)(), stage(replace(load, device="cpu"))())
    require(error < TOLERANCES[stage], f"by {error:.2%} of the CPU's")
    return f"{error:.2%} from the CPU"


def build_recipes() -> dict[str, TrainSettings]:
    """Each with just enough work to take every step once."""
    budget: dict[str, Any] = {"close_scenes": 16, "wide_scenes": 1, "steps": 3, "batch_patches": 512}
    maps = FeatureMapSettings(learned=LearnedSettings(**budget), codebook=CodebookSettings(views_per_class=3, words=50))
    base = TrainSettings("", features=FeatureSettings("random_dino"), method="feature_maps", feature_maps=maps)
    windows = {"max_epochs": 2}
    return {
        "default": base,
        "codebook": replace(base, features=FeatureSettings("surf")),
        "fine_tuned": replace(base, method="dense", dense=DenseSettings(finetune=True, **budget)),
        "hog": replace(base, method="hog", trainer=windows),
        "kfan": replace(base, method="kfan", trainer=windows),
    }


def check_recipe(settings: TrainSettings, device: str) -> str:
    """Train on the device and save; then the model must see the same there as on the CPU."""
    scenes, held_out = (SceneShots(scene_maker(device), count, (count,)) for count in (8, 1))
    mixture = Mixture(CATALOGUE.names, {"cad": scenes}, validation=held_out, device=device)
    with tempfile.TemporaryDirectory() as folder:
        training = Run(Path(folder), torch.device(device), settings.trainer)
        save_detector(Path(folder), fit_method(str(settings.method), mixture, CATALOGUE, settings, training), {})
        finders = [Finder.load(folder, place) for place in (device, "cpu")]
    photo = Load("cpu", 1, 256).pictures()[0]
    best, on_cpu = (max((found.score for found in finder(photo, threshold=0)), default=0) for finder in finders)
    report = f"best score {best:.3g}, and {on_cpu:.3g} on the CPU"
    require(best > 0 and math.isclose(best, on_cpu, rel_tol=0.25), report)
    return report
