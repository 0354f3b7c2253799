"""Section 6.5: the ROC of all views' recognisers, combined by the largest response."""

from collections import defaultdict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.pipelines.experiments.recognition import Recognition
from mvdet.pipelines.experiments.results import Row, roc_areas, roc_curve, summary
from mvdet.pipelines.experiments.subjects import REAL_ONLY, among, load_subjects
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.render.draws import Draws

POOLED = "all views in one recogniser"


def multi_view_study(settings: TrainSettings, folder: Path, device: torch.device) -> tuple[list[Row], Figure]:
    """Each view has N real photos, and virtual ones made from the other views' N alone."""
    study = settings.study
    task, subjects = Recognition(settings, device), load_subjects(settings, device, turn_all=False)
    responses: dict[tuple[int, str], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for fold, (trained, held_out) in enumerate(subjects.folds(study.repeats, settings.seed)):
        draws = Draws(settings.seed, fold)
        tested = among([cutout for view in subjects.real for cutout in view], held_out, draws)
        shuffled = [among(view, trained, draws) for view in subjects.real]
        for count in sorted(n for n in set(study.real) if tested and n <= min(map(len, shuffled))):
            real = [view[:count] for view in shuffled]
            drawn = {cutout.source for view in real for cutout in view}
            systems = {POOLED: [[cutout for view in real for cutout in view]], REAL_ONLY: real}
            for name, views in subjects.virtual.items():
                made = [among(view, drawn, Draws(settings.seed, fold))[: study.virtual] for view in views]
                systems[name] = [own + virtual for own, virtual in zip(real, made, strict=True)]
            both = task.trial([group for groups in systems.values() for group in groups], tested)
            objects, backgrounds = (side.split([len(groups) for groups in systems.values()], 1) for side in both)
            for name, found, false in zip(systems, objects, backgrounds, strict=True):
                responses[count, name].append((found.amax(1), false.amax(1)))
    if not responses:
        raise MvdetError("some view has too few photos to train on: lower study.real, or label more objects")
    rows = [
        {"condition": name, "real_per_view": count}
        | summary("roc_area", [float(roc_areas(found[:, None], false[:, None])) for found, false in folds])
        for (count, name), folds in responses.items()
    ]
    return rows, _plot(responses)


def _plot(responses: dict[tuple[int, str], list[tuple[Tensor, Tensor]]]) -> Figure:
    counts, rates = sorted({count for count, _ in responses}), torch.linspace(0, 1, 201)
    figure = Figure(figsize=(max(4 * len(counts), 8), 4.8), layout="constrained")
    panels = dict(zip(counts, figure.subplots(1, len(counts), sharey=True, squeeze=False)[0], strict=True))
    for (count, name), folds in responses.items():
        panels[count].plot(rates, torch.stack([roc_curve(*fold, rates) for fold in folds]).mean(0), label=name)
        panels[count].set(title=f"Real photos in each view: {count}", xlabel="false positive rate")
    panels[counts[0]].set_ylabel("true positive rate")
    figure.legend(*panels[counts[0]].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
