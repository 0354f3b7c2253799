"""Find an object class from any viewpoint, with its box, viewpoint and 3D pose."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mvdet.errors import MvdetError as MvdetError
    from mvdet.pipelines.demo import DemoSettings as DemoSettings
    from mvdet.pipelines.demo import demo as demo
    from mvdet.pipelines.detect import DetectSettings as DetectSettings
    from mvdet.pipelines.detect import detect as detect
    from mvdet.pipelines.evaluate import evaluate as evaluate
    from mvdet.pipelines.finder import Finder as Finder
    from mvdet.pipelines.presets import with_preset as with_preset
    from mvdet.pipelines.settings import DataSettings as DataSettings
    from mvdet.pipelines.synthesis.run import synthesise as synthesise
    from mvdet.pipelines.synthesis.settings import SynthSettings as SynthSettings
    from mvdet.pipelines.train import train as train
    from mvdet.pipelines.train_settings import TrainSettings as TrainSettings

__version__ = "0.4.0"

# Imported on first use, so that `mvdet --help` does not wait for torch.
_HOMES = {
    "MvdetError": "errors",
    "DemoSettings": "pipelines.demo",
    "demo": "pipelines.demo",
    "DetectSettings": "pipelines.detect",
    "detect": "pipelines.detect",
    "evaluate": "pipelines.evaluate",
    "Finder": "pipelines.finder",
    "with_preset": "pipelines.presets",
    "DataSettings": "pipelines.settings",
    "synthesise": "pipelines.synthesis.run",
    "SynthSettings": "pipelines.synthesis.settings",
    "train": "pipelines.train",
    "TrainSettings": "pipelines.train_settings",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mvdet' has no attribute {name!r}")
    return getattr(import_module(f"mvdet.{_HOMES[name]}"), name)
