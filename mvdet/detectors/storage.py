"""Detectors of every method, to and from model folders."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from mvdet.errors import MvdetError
from mvdet.feature_maps.objects import Detector
from mvdet.features.base import Extractor
from mvdet.io.model_folder import load_model, restoring, save_model

# Named, so that detection imports only the method that it runs.
_RESTORERS = {
    "feature_maps": "mvdet.feature_maps.storage:restore_detector",
    "dense": "mvdet.detectors.dense.detector:DenseDetector.restore",
    "hog": "mvdet.detectors.hog.detector:HogDetector.restore",
    "kfan": "mvdet.detectors.kfan.detector:KfanDetector.restore",
    "torchvision": "mvdet.detectors.torchvision.detector:TorchvisionDetector.restore",
}


def save_detector(folder: Path, detector: Detector, config: dict[str, Any]) -> None:
    save_model(folder, detector.method, detector.describe(), detector.state_dict(), config)


def load_detector(folder: str | Path, extractor: Extractor | None = None) -> Detector:
    """`extractor` stands in for the one that the model names, if it names one."""
    saved = load_model(folder)
    with restoring(folder, saved):
        if saved.method not in _RESTORERS:
            raise MvdetError(f"{folder}: a {saved.method} model does not detect; train one with data.cad=FOLDER")
        restore = resolve_name(_RESTORERS[saved.method])
        return restore(saved, extractor) if "features" in saved.description else restore(saved)
