"""`mvdet train experiment=chiu_…`: run a study, which writes a table and a plot instead of a model."""

from pathlib import Path

import torch

from mvdet.pipelines.experiments.hog import hog_study
from mvdet.pipelines.experiments.multi_view import multi_view_study
from mvdet.pipelines.experiments.novel_view import novel_view_study
from mvdet.pipelines.experiments.results import write_table
from mvdet.pipelines.train_settings import TrainSettings

STUDIES = {"novel_view": novel_view_study, "multi_view": multi_view_study, "hog": hog_study}


def run_study(settings: TrainSettings, folder: Path, device: torch.device) -> None:
    """Writes `results.csv`, which is also printed, and `results.png`."""
    rows, figure = STUDIES[str(settings.study.name)](settings, folder, device)
    write_table(rows, folder / "results.csv")
    figure.savefig(folder / "results.png", dpi=110)
