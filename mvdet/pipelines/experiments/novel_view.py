"""Section 6.4: one view's ROC area against its number of real photos, for each way to make virtual ones."""

from collections import defaultdict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mvdet.errors import MvdetError
from mvdet.pipelines.experiments.cutouts import Cutout
from mvdet.pipelines.experiments.recognition import Recognition
from mvdet.pipelines.experiments.results import Row, roc_areas, summary
from mvdet.pipelines.experiments.subjects import REAL_ONLY, among, load_subjects
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.render.draws import Draws

Recipe = tuple[str, int, int]
"""The condition, and the numbers of real and of virtual photos."""


def novel_view_study(settings: TrainSettings, folder: Path, device: torch.device) -> tuple[list[Row], Figure]:
    study = settings.study
    task, subjects = Recognition(settings, device), load_subjects(settings, device, turn_all=True)
    mixes = {(n, study.virtual) for n in (0, *study.real)} | {(0, 2 * n) for n in study.real}
    recipes = [(REAL_ONLY, n, 0) for n in sorted(set(study.real))]
    recipes += [(name, *mix) for name in subjects.virtual for mix in sorted(mixes)]
    areas: dict[Recipe, list[float]] = defaultdict(list)
    for fold, (trained, held_out) in enumerate(subjects.folds(study.repeats, settings.seed)):
        for view, real in enumerate(subjects.real):
            key = settings.seed, fold, view
            own, tested = (among(real, photos, Draws(*key)) for photos in (trained, held_out))
            made = {name: among(views[view], trained, Draws(*key)) for name, views in subjects.virtual.items()}
            examples: dict[Recipe, list[Cutout]] = {
                (name, n, m): own[:n] + made.get(name, [])[:m]
                for name, n, m in recipes
                if n <= len(own) and m <= len(made.get(name, []))
            }
            if tested and examples:
                measured = roc_areas(*task.trial(list(examples.values()), tested))
                for recipe, area in zip(examples, measured.tolist(), strict=True):
                    areas[recipe].append(area)
    if not areas:
        raise MvdetError("no view has photos enough to train and test on: lower study.real, or label more objects")
    rows = [
        {"condition": name, "real": n, "virtual": m} | summary("roc_area", areas[name, n, m])
        for name, n, m in recipes
        if (name, n, m) in areas
    ]
    return rows, _plot(rows, study.virtual, study.real)


def _plot(rows: list[Row], added: int, counts: list[int]) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    mixed, alone = figure.subplots(1, 2, sharey=True)
    for name in dict.fromkeys(row["condition"] for row in rows):
        areas = {(row["real"], row["virtual"]): row["roc_area"] for row in rows if row["condition"] == name}
        panels = {
            mixed: {n: (n, 0 if name == REAL_ONLY else added) for n in sorted({0, *counts})},
            alone: {n: (n, 0) if name == REAL_ONLY else (0, 2 * n) for n in sorted(counts)},
        }
        for axes, points in panels.items():
            shown = {n: areas[mix] for n, mix in points.items() if mix in areas}
            axes.plot(list(shown), list(shown.values()), "o-", label=name)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    mixed.set(title=f"N real photos and {added} virtual", xlabel="N", ylabel="ROC area")
    alone.set(title="N real photos, or 2N virtual and no real one", xlabel="N")
    figure.legend(*mixed.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
