"""An image that is wider than JPEG allows does not fail a run."""

import json

import pytest
import torch

from mvdet import DetectSettings, MvdetError, detect, evaluate
from mvdet.io.photos import photo_header, write_picture

WIDTH = 70_000
HEIGHT = 20


def test_detect_and_eval_process_an_elongated_image(quick_model, plugin, tmp_path):
    sizes = {"a.png": (64, 48), "strip.png": (WIDTH, HEIGHT), "z.png": (64, 48)}
    for name, (width, height) in sizes.items():
        write_picture(tmp_path / "set" / name, torch.rand(3, height, width))
    labels = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(sizes)],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, WIDTH, HEIGHT]}],
        "categories": [{"id": 1, "name": "car"}],
    }
    (tmp_path / "set/labels.json").write_text(json.dumps(labels))
    paths = {"model": str(quick_model), "input": str(tmp_path / "set"), "out": str(tmp_path / "out")}
    result = detect(DetectSettings(**paths, threshold=0, plugins=[str(plugin)]))
    assert (result.photos, result.skipped) == (3, [])
    drawn_sizes = {path.name: photo_header(path)[0] for path in (tmp_path / "out/pictures").iterdir()}
    assert drawn_sizes == {"a.png.jpg": (64, 48), "strip.png": (WIDTH, HEIGHT), "z.png.jpg": (64, 48)}
    (tmp_path / "none.json").write_text("[]")
    evaluate(tmp_path / "none.json", tmp_path / "set", tmp_path / "report")
    assert "strip.png" in (tmp_path / "report/report.html").read_text(encoding="utf-8")


def test_write_picture_names_the_jpeg_limit(tmp_path):
    with pytest.raises(MvdetError, match="70000×20 exceeds JPEG's limit"):
        write_picture(tmp_path / "strip.jpg", torch.zeros(3, HEIGHT, WIDTH))
