"""`mvdet demo`: train on built-in shapes, and find unseen ones in new scenes."""

from dataclasses import dataclass, field, replace
from typing import Any

from mvdet.detectors.data.settings import MixSettings
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.settings import FeatureMapSettings, SearchSettings
from mvdet.features.build import FeatureSettings
from mvdet.io.outputs import output_folder
from mvdet.pipelines.detect import DetectSettings, detect
from mvdet.pipelines.device import choose_device
from mvdet.pipelines.evaluate import evaluate
from mvdet.pipelines.synthesis.run import synthesise
from mvdet.pipelines.synthesis.settings import SynthSettings
from mvdet.pipelines.train_detector import train_detector
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.render.catalogue import Catalogue
from mvdet.render.layout import SceneSettings
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.views import ViewSettings

KINDS = ("car", "chair")


@dataclass(frozen=True)
class DemoSettings:
    out: str = "demo"
    shapes: int = 24
    """How many shapes of each kind are trained on. The scenes show as many others."""
    scenes: int = 16
    scene: SceneSettings = field(
        default_factory=lambda: SceneSettings(
            object_size=[0.42, 0.7],
            focal=[1.4, 1.4],
            neighbours=0.1,
            occluders=0.0,
            halved=0.0,
            stretch=0.0,
            repaint=0.0,
        )
    )
    views: ViewSettings = field(default_factory=lambda: ViewSettings(elevation=[0.0, 40.0], roll=[-8.0, 8.0]))
    features: FeatureSettings = field(default_factory=FeatureSettings)
    feature_maps: FeatureMapSettings = field(
        default_factory=lambda: FeatureMapSettings(
            learned=LearnedSettings(
                close_scenes=1200,
                wide_scenes=0,
                steps=900,
                width=96,
                batch_patches=3072,
                learning_rate=0.005,
                dropout=0.1,
                noise=0.1,
                blend=0.2,
            ),
            search=SearchSettings(levels=[336], second_looks=5),
        )
    )
    seed: int = 0
    device: str = "auto"
    overwrite: bool = False


def demo(settings: DemoSettings) -> dict[str, Any]:
    """Writes model/, scenes/, result/ with the pictures, and report/. Returns the metrics."""
    shared: dict[str, Any] = {"views": settings.views, "seed": settings.seed, "device": settings.device}
    seen, unseen = (built_in_catalogue(range(first, first + settings.shapes)) for first in (0, settings.shapes))
    # One photo cannot tell a large object from a near one, so positions are scored at the size of the class.
    unseen = replace(unseen, shapes=replace(unseen.shapes, radii=seen.shapes.radii))
    with output_folder(settings.out, settings.overwrite) as folder:
        model, scenes, result = (str(folder / name) for name in ("model", "scenes", "result"))
        recipe: dict[str, Any] = {"features": settings.features, "feature_maps": settings.feature_maps}
        training = TrainSettings(model, mix=MixSettings(held_out=0), **recipe, **shared)
        train_detector(training, folder / "model", choose_device(settings.device), seen)
        testing = SynthSettings(scenes, count=settings.scenes, scene=settings.scene, **shared)
        synthesise(replace(testing, seed=settings.seed + 1), unseen)
        detect(DetectSettings(model, scenes, result, device=settings.device))
        return evaluate(result, scenes, folder / "report")


def built_in_catalogue(seeds: range) -> Catalogue:
    return Catalogue.of({kind: [make_shape(kind, seed) for seed in seeds] for kind in KINDS})
