"""Writes eth80's labels with car1's model-labelled parts added: `python -m benchmarks.eth80_parts FILE.json`."""

import sys
from pathlib import Path

import numpy as np
from pycocotools import mask as rle

from benchmarks.potemkin_quality import DATA, with_parts
from mvdet.io.files import read_json, write_json
from mvdet.io.sets import open_set


def write_labels(path: Path) -> None:
    content = read_json(DATA / "eth80" / "annotations.json")
    labels = {label.id: label for photo in open_set(DATA / "eth80").photos for label in photo.annotations}
    for row in content["annotations"]:
        label = labels[row["id"]]
        if label.instance == "car1" and label.elevation == 0 and (parts := with_parts(label).parts):
            masks = {name: np.asfortranarray(part() & label.mask(), np.uint8) for name, part in parts.items()}
            codes = {name: rle.encode(mask) for name, mask in masks.items() if mask.any()}
            row["parts"] = {name: code | {"counts": code["counts"].decode()} for name, code in codes.items()}
    write_json(path, content)


if __name__ == "__main__":
    write_labels(Path(sys.argv[1]))
