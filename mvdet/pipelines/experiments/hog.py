"""Section 6.6: the precision and recall of HOG detectors, trained with and without virtual photos."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from mvdet.errors import MvdetError
from mvdet.evaluation.matching import ClassResult, judge
from mvdet.evaluation.precision import eleven_point_ap, hit_flags, precision_recall
from mvdet.io.detections import read_detections, write_detections
from mvdet.io.records import PhotoSet
from mvdet.pipelines.experiments.results import Row, summary
from mvdet.pipelines.finder import Finder
from mvdet.pipelines.train_detector import train_detector
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.pipelines.training.choice import choose

CONDITIONS = {"virtual": True, "real": False}
"""Virtual photos go first, since more can be wrong with their input."""
NAMES = {"real": "real photos", "virtual": "real and virtual photos"}
LOWEST = 0.002


def hog_study(settings: TrainSettings, folder: Path, device: torch.device) -> tuple[list[Row], Figure]:
    """Each run leaves its model and its `detections.json` in a folder of its own, such as `virtual-0`."""
    if settings.data.validation is None:
        raise MvdetError("this experiment tests on a split of data.photos: name it, as in data.validation=val")
    choice = choose(settings.data, 0, settings.seed)
    truth = PhotoSet(choice.validation)
    blind = replace(settings, data=replace(settings.data, validation=None), mix=replace(settings.mix, held_out=0))
    results: dict[tuple[str, str], list[ClassResult]] = defaultdict(list)
    for seed in range(settings.seed, settings.seed + settings.study.repeats):
        for condition, virtual in CONDITIONS.items():
            file = folder / f"{condition}-{seed}" / "detections.json"
            if not file.is_file():  # else a killed study had come this far
                _train_and_detect(replace(blind, method="hog", virtual=virtual, seed=seed), truth, file, device)
            found = read_detections(file)
            for name in choice.classes:
                if (result := judge(found, truth, name)).targets:
                    results[name, condition].append(result)
    if not results:
        raise MvdetError(f"data.validation={settings.data.validation} shows none of the classes: name another split")
    results = dict(sorted(results.items()))
    rows = [
        {"class": name, "condition": NAMES[condition]}
        | summary("ap", [eleven_point_ap(hit_flags(run), len(run.targets)) for run in runs])
        for (name, condition), runs in results.items()
    ]
    return rows, _plot(list(results.values()), rows)


def _train_and_detect(settings: TrainSettings, truth: PhotoSet, file: Path, device: torch.device) -> None:
    file.parent.mkdir(exist_ok=True)
    finder = Finder(train_detector(settings, file.parent, device))
    detections = finder.batch([photo.path for photo in truth.photos], threshold=LOWEST)
    found = (
        replace(detection, file_name=photo.file_name, image_id=photo.id)
        for photo, photo_detections in zip(truth.photos, detections, strict=True)
        for detection in photo_detections
    )
    write_detections(file, found)


def _plot(results: list[list[ClassResult]], rows: list[Row]) -> Figure:
    """A line for each run."""
    figure = Figure(figsize=(6.5, 5), layout="constrained")
    axes = figure.subplots()
    for number, (runs, row) in enumerate(zip(results, rows, strict=True)):
        label = f"{row['class']}, {row['condition']}: AP {row['ap']}".replace("$", r"\$")
        for seed, run in enumerate(runs):
            precision, recall = precision_recall(hit_flags(run), len(run.targets))
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            axes.plot(recall, envelope, color=f"C{number}", linewidth=1, label=None if seed else label)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.legend()
    return figure
