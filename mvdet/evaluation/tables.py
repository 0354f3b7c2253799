"""The metrics as titled tables, for the terminal and the report."""

from dataclasses import dataclass
from typing import Any

from mvdet.evaluation.metrics import is_count
from mvdet.evaluation.viewpoints import AVP_BINS

SECTIONS = {
    "detection": (
        "Detection",
        "AP is VOC2007's 11-point AP at IoU 0.5, and area AP that of later years. COCO AP is the mean over IoU 0.5 to "
        "0.95. Recall is at any score.",
    ),
    "viewpoint": (
        "Viewpoint",
        "The azimuth of a hit is right within 45°. Errors of the whole rotation count a missed object as 180° off. "
        "AVP N is AP where a hit must also be in the right one of N azimuth bins.",
    ),
    "pose": (
        "6-DoF pose",
        "Clear objects are at least 90% visible, and occluded ones 50% to 90%. The medians are of the clear ones. "
        "ADD(-S) is the share of all that are under 0.1 diameters off; MSSD and MSPD are BOP's average recalls, "
        "and BOP reports their pooled row.",
    ),
    "ap_lost": (
        "AP lost",
        "What mending one kind of error, alone, would add to AP. Localisation: a box at IoU 0.1 to 0.5. "
        "Confusion: a box on another class. Missed: no box on or near the object.",
    ),
    "by_size": ("AP by object size", "Small boxes are under 32² pixels, and large ones over 96²."),
    "by_viewpoint": ("By viewpoint", "The objects labelled as facing each way, classes together."),
    "flips": (
        "Flips",
        "Where the hits' azimuths land: within 45°, with front and back swapped, with left and right swapped "
        "(mirror), or elsewhere.",
    ),
    "by_threshold": ("By score threshold", "The detections that score at least this, classes together."),
}
HEADINGS = {
    "ap": "AP",
    "ap_area": "area AP",
    "coco_ap": "COCO AP",
    "coco_ap50": "COCO, IoU 0.5",
    "coco_ap75": "COCO, IoU 0.75",
    "views": "hits",
    "view4": "right azimuth",
    "acc30": "rotation within 30°",
    "median": "median error, °",
    **{f"avp{bins}": f"AVP {bins}" for bins in AVP_BINS},
    "median_degrees": "median rotation, °",
    "median_diameters": "median position, diameters",
    "median_of_distance": "the same, of the distance",
    "within_15_degrees": "clear, within 15°",
    "occluded_within_15": "occluded, within 15°",
    "add": "ADD(-S)",
    "mssd": "MSSD",
    "mspd": "MSPD",
    "right": "correct",
    "front_back": "front-back",
}
"""The report's names for the keys that are not plain words."""
_DEGREES = ("median", "median_degrees")


@dataclass(frozen=True)
class Cell:
    text: str
    share: float | None = None
    """The value, where it lies in 0..1 and so can be drawn as a bar."""


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]
    means: list[tuple[str, list[Cell]]]


def tables(metrics: dict[str, Any]) -> dict[str, Table]:
    found = {}
    for key, (title, note) in SECTIONS.items():
        if section := metrics.get(key):
            rows = section.get("classes", section)
            means = {
                name.replace("_", ", "): row for name, row in section.items() if name.startswith(("mean", "pooled"))
            }
            columns = list(dict.fromkeys(column for row in rows.values() for column in row))
            found[key] = Table(title, note, columns, _cells(rows, columns), _cells(means, columns))
    return found


def _cells(rows: dict[str, Any], columns: list[str]) -> list[tuple[str, list[Cell]]]:
    return [(name, [_cell(column, row.get(column)) for column in columns]) for name, row in rows.items()]


def _cell(column: str, value: float | None) -> Cell:
    if value is None or is_count(column):
        return Cell("" if value is None else str(value))
    return Cell(f"{value:.1f}") if column in _DEGREES else Cell(f"{value:.3f}", None if "median" in column else value)


def headlines(metrics: dict[str, Any]) -> dict[str, str]:
    """The few figures to read first, by their names."""
    found = {"mean AP": f"{metrics['detection']['mean']['ap']:.3f}"}
    kind, lost = max(metrics["ap_lost"]["mean"].items(), key=lambda loss: loss[1])
    if lost > 0:
        found[f"largest loss of AP: {kind}"] = f"{lost:.3f}"
    for section, keys in (("viewpoint", ("view4", "acc30")), ("pose", ("median_degrees", "add", "mssd", "mspd"))):
        means = metrics.get(section, {}).get("mean", {})
        found |= {HEADINGS[key]: _cell(key, means[key]).text for key in keys if key in means}
    return found


def summary(metrics: dict[str, Any]) -> list[str]:
    lines = [
        f"{metrics['detections']:,} detections in {metrics['photos']:,} photos. "
        f"At any score, classes together: precision {metrics['precision']:.3f}, recall {metrics['recall']:.3f}."
    ]
    if metrics["detections_elsewhere"]:
        lines.append(f"{metrics['detections_elsewhere']:,} more are in photos outside the set, and are not scored.")
    if metrics["classes_without_objects"]:
        lines.append(f"The set has no objects of {', '.join(metrics['classes_without_objects'])}: not in the means.")
    return lines


def format_metrics(metrics: dict[str, Any]) -> str:
    """The main tables as plain text."""
    blocks = []
    for key, table in tables(metrics).items():
        if key in ("detection", "viewpoint", "pose", "ap_lost"):
            grid = [[table.title, *table.columns]]
            grid += [
                [" ".join(name.split()), *(cell.text for cell in cells)] for name, cells in table.rows + table.means
            ]
            first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
            lines = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in grid)
            blocks.append("\n".join(lines))
    return "\n\n".join([*blocks, "\n".join(summary(metrics))])
