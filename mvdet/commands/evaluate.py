"""`mvdet eval`."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import MISSING

from mvdet.evaluation.tables import format_metrics
from mvdet.pipelines.evaluate import evaluate


@dataclass
class EvalSettings:
    detections: str = MISSING
    truth: str = MISSING
    out: str | None = None
    """Where `metrics.json` and `report.html` go. Left out, the scores are only printed."""
    split: str | None = None
    images: str | None = None
    classes: list[str] | None = None
    overwrite: bool = False


def run(settings: EvalSettings) -> int:
    print(format_metrics(evaluate(**vars(settings))))
    if settings.out is not None:
        print(f"The report is {Path(settings.out, 'report.html')}")
    return 0
