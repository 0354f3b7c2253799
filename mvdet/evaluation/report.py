"""One HTML page with everything in it: tables, curves and pictures."""

import base64
import io
from importlib.resources import files

import jinja2
import numpy as np

from mvdet.evaluation.matching import ClassResult
from mvdet.evaluation.metrics import Evaluation
from mvdet.evaluation.precision import hit_flags, precision_recall
from mvdet.evaluation.tables import HEADINGS, headlines, summary, tables
from mvdet.evaluation.worst_cases import Case, picture, worst_cases

_MOST_PICTURES = 240


def render_report(evaluation: Evaluation, title: str) -> str:
    count = min(6, max(1, _MOST_PICTURES // (3 * len(evaluation.results))))
    source = files("mvdet.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return template.render(
        title=title,
        headlines=headlines(evaluation.metrics),
        headings=HEADINGS,
        summary=summary(evaluation.metrics),
        tables=tables(evaluation.metrics),
        scores=evaluation.metrics["detection"]["classes"],
        curves={name: _curve(result) for name, result in evaluation.results.items()},
        cases={name: worst_cases(result, evaluation.pose_errors, count) for name, result in evaluation.results.items()},
        picture_uri=_picture_uri,
    )


def _curve(result: ClassResult) -> str:
    """The precision-recall curve as SVG points in a square of side 200."""
    precision, recall = precision_recall(hit_flags(result), len(result.targets))
    xs, ys = np.rint(200 * np.append(0, recall)), np.rint(200 * (1 - np.append(precision[:1], precision)))
    return " ".join(dict.fromkeys(f"{x:g},{y:g}" for x, y in zip(xs, ys, strict=False)))


def _picture_uri(case: Case) -> str | None:
    if (image := picture(case)) is None:
        return None
    image.save(encoded := io.BytesIO(), "JPEG", quality=82)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
