"""Labelled scenes in memory, against the targets for an H100."""

import os
from functools import cache
from pathlib import Path

from benchmarks.timing import Row, require, time_rate
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.pipelines.demo import built_in_catalogue
from mvdet.render.backdrops import Backdrops
from mvdet.render.catalogue import load_catalogue
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.render.scenes import SceneMaker
from mvdet.render.views import ViewSettings
from mvdet.utils.compilation import set_compilation

CLOSE_TARGET_RATE = 10_000
WIDE_TARGET_RATE = 2_000
BATCHES_PER_TIMING = 4
"""As in training, the host samples one batch while the device renders the last."""
MAX_IMAGE_ERROR = 1e-3
MAX_LABEL_ERROR = 1e-4


def time_close_scenes(device: str, scene_count: int) -> Row:
    """The 224² scenes of the default training."""
    return _time_scenes(device, scene_count, LearnedSettings().close, CLOSE_TARGET_RATE)


def time_wide_scenes(device: str, scene_count: int) -> Row:
    """The 640×480 scenes of `mvdet synth`."""
    return _time_scenes(device, scene_count, SceneSettings(), WIDE_TARGET_RATE)


@cache
def _load_scene_maker(device: str) -> tuple[SceneMaker, str]:
    """A generator, and what its meshes are."""
    directory = Path(os.environ.get("MVDET_DATA", os.devnull)).expanduser()
    if (directory / "cad").is_dir() and (directory / "backgrounds").is_dir():
        sources = load_catalogue(directory / "cad", align=False), Backdrops.from_photos(directory / "backgrounds")
        return SceneMaker(*sources, ViewSettings(), device), "CAD models"
    return SceneMaker(built_in_catalogue(range(10)), Backdrops.generated(16), ViewSettings(), device), "built-in shapes"


def _time_scenes(device: str, scene_count: int, settings: SceneSettings, target_rate: int) -> Row:
    maker, source = _load_scene_maker(device)
    with set_compilation(False):
        expected = maker(scene_count, settings, Draws(0))
    with set_compilation(True):
        scenes = maker(scene_count, settings, Draws(0))
        require((scenes.images - expected.images).abs().mean() < MAX_IMAGE_ERROR, "compiled and eager images")
        require((scenes.slots != expected.slots).float().mean() < MAX_LABEL_ERROR, "compiled and eager masks")
        require((scenes.boxes - expected.boxes).abs().mean() < 0.01, "compiled and eager boxes")

        def generate_batches() -> None:
            for seed in range(BATCHES_PER_TIMING):
                maker(scene_count, settings, Draws(seed))

        name = f"scenes, {settings.width}×{settings.height}, {source}"
        return time_rate(name, generate_batches, BATCHES_PER_TIMING * scene_count, device, target_rate)
