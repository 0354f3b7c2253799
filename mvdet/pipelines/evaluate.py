"""Scoring a detections file against a labelled set."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from mvdet.evaluation.metrics import score
from mvdet.evaluation.report import render_report
from mvdet.io.detections import read_detections
from mvdet.io.files import atomic_file, read_json, write_json
from mvdet.io.outputs import output_folder
from mvdet.io.sets import open_set
from mvdet.pipelines.inputs import iterate_dataset_files, list_paths


def evaluate(
    detections: Path | str,
    truth: Path | str,
    out: Path | str | None = None,
    split: str | None = None,
    images: Path | str | None = None,
    classes: Sequence[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """The metrics of `detections` (the file or its folder). With `out`, also writes `metrics.json` and `report.html`.

    The classes scored are `classes`, else the model's as the `run.json` beside the detections lists them, else those
    that the detections name.
    """
    file = Path(detections).expanduser()
    if file.is_dir():
        file /= "detections.json"
    results = read_detections(file)
    dataset = open_set(truth, split, images)
    inputs = chain(list_paths(file, truth, images), iterate_dataset_files(dataset))
    with nullcontext() if out is None else output_folder(out, overwrite, inputs=inputs) as folder:
        wanted = [classes] if isinstance(classes, str) else classes
        evaluation = score(results, dataset, wanted or _model_classes(file))
        if folder:
            write_json(folder / "metrics.json", evaluation.metrics)
            title = f"{file.resolve().parent.name}/{file.name} against {Path(truth).resolve().name} {split or ''}"
            with atomic_file(folder / "report.html") as partial:
                partial.write_text(render_report(evaluation, title.strip()), encoding="utf-8", errors="replace")
    return evaluation.metrics


def _model_classes(detections: Path) -> list[str] | None:
    file = detections.with_name("run.json")
    run = read_json(file) if file.is_file() else None
    return run.get("classes") if isinstance(run, dict) else None
