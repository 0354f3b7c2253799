"""Pose errors on built-in shapes that training never saw: the demo, with the default training budget for each class.

Run as `python -m benchmarks.unseen_shapes OUT`. Each picture has one object, at about the paper's distances.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from mvdet import DemoSettings, Finder, demo
from mvdet.evaluation.tables import format_metrics
from mvdet.feature_maps.learned.settings import FULL_BUDGET, LearnedSettings
from mvdet.feature_maps.settings import FeatureMapSettings
from mvdet.geometry.viewpoint import rotation_angle
from mvdet.io.detections import read_detections
from mvdet.io.sets import open_set


def print_errors(out: Path) -> None:
    """Medians over the objects at least 90% unhidden, each against its picture's best detection of the class."""
    model, found = Finder.load(out / "model").detector, read_detections(out / "result/detections.json")
    lengths = dict(zip(model.classes, (model.shapes.sizes.amax(1) * model.shapes.radii).tolist(), strict=True))
    errors: dict[str, list[list[float]]] = {name: [] for name in (*model.classes, "all")}
    for photo in open_set(out / "scenes").photos:
        for truth in (label for label in photo.annotations if (label.visible or 0) >= 0.9):
            best = next((d for d in found if (d.image_id, d.category) == (photo.id, truth.category)), None)
            length, row = lengths[truth.category], [180.0, torch.inf]
            if best:
                rotations = torch.tensor([best.R, truth.R]).view(2, 3, 3)
                row = [
                    float(rotation_angle(*rotations)),
                    float(torch.tensor([best.t, truth.t]).diff(dim=0).norm()) / length,
                ]
            for name in (truth.category, "all"):
                errors[name].append([*row, float(torch.tensor(truth.t).norm()) / length])
    for name, rows in errors.items():
        degrees, position, distance = torch.tensor(rows).median(0).values.tolist()
        print(f"{name}: {len(rows)} objects, {degrees:.1f}°, {position:.1%} of the length, at {distance:.1f} lengths")


if __name__ == "__main__":
    recipe = FeatureMapSettings(learned=LearnedSettings().with_budget(FULL_BUDGET, 0.4))
    scene = replace(DemoSettings().scene, groups=1, neighbours=0.0)
    print(format_metrics(demo(DemoSettings(sys.argv[1], shapes=40, scenes=150, scene=scene, feature_maps=recipe))))
    print_errors(Path(sys.argv[1]))
