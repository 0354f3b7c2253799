"""The metrics agree with the benchmark's own scorer, on perturbed ground truth."""

import json
import runpy

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from mvdet.io.detections import write_detections
from mvdet.io.records import Detection
from mvdet.io.sets import open_set
from mvdet.pipelines.evaluate import evaluate


@pytest.fixture(scope="module")
def scorer(benchmark_data):
    script = benchmark_data.parent / "tools" / "score.py"
    if not script.is_file():
        pytest.skip("needs tools/score.py beside the benchmark data")
    return runpy.run_path(str(script))


def perturbed(truth, file):
    """Writes none to three noisy copies of each object, some under another class, and returns the rows."""
    random, names, found = np.random.default_rng(0), list(truth.categories), []
    for photo in truth.photos:
        for label in photo.annotations:
            for _ in range(random.choice([0, 1, 1, 1, 2, 3])):
                x, y, w, h = label.bbox
                noise = random.choice([0, 0.05, 0.3])
                dx, dy, dw, dh = random.normal(0, noise, 4)
                pose = {}
                if label.R:
                    turn = Rotation.from_rotvec(random.normal(0, 0.12, 3)) * Rotation.from_matrix(
                        np.reshape(label.R, (3, 3))
                    )
                    pose = {"R": tuple(turn.as_matrix().ravel()), "t": tuple(label.t + random.normal(0, 8, 3))}
                detection = Detection(
                    photo.file_name,
                    photo.id,
                    label.category if random.random() < 0.9 else str(random.choice(names)),
                    1,
                    round(random.random() * (1 - noise), 2),
                    (x + dx * w, y + dy * h, w * np.exp(dw), h * np.exp(dh)),
                    azimuth=((label.azimuth or 0) + random.normal(0, 20) + random.choice([0, 0, 0, 180])) % 360,
                    elevation=(label.elevation or 0) + random.normal(0, 5),
                    roll=label.roll,
                    **pose,
                )
                found.append(detection)
    write_detections(file, found)
    return json.loads(file.read_text())


def assert_same(ours, theirs, keys, mean="mean"):
    for name, row in theirs.items():
        mine = ours[mean] if name == "mean" else ours["classes"][name]
        for key in keys & row.keys():
            rounding = 0.1 if key in ("median", "median_degrees") else 0.001
            assert mine[key] == pytest.approx(row[key], abs=rounding), (name, key)


def test_detection(benchmark_data, scorer, tmp_path):
    root, file = benchmark_data / "voc2007", tmp_path / "detections.json"
    theirs = scorer["detection"](root, "train", perturbed(open_set(root, "train"), file))
    ours = evaluate(file, root, split="train", classes=scorer["CLASSES"])
    for key in ("precision", "recall"):
        assert ours[key] == pytest.approx(theirs.pop(key), abs=0.001)
    assert 0.2 < theirs["mean"]["ap"] < 0.9
    assert_same(ours["detection"], theirs, {"n", "ap"})
    assert_same(ours["viewpoint"], theirs, {"views", "view4"})


def test_viewpoint(benchmark_data, scorer, tmp_path):
    root, file = benchmark_data / "pascal3d", tmp_path / "detections.json"
    theirs = scorer["viewpoint"](root / "annotations.json", perturbed(open_set(root), file))
    assert_same(evaluate(file, root)["viewpoint"], theirs, {"n", "acc30", "median"})


def test_pose(benchmark_data, scorer, tmp_path):
    root, file = benchmark_data / "lmo", tmp_path / "detections.json"
    theirs = scorer["pose"](root, perturbed(open_set(root), file))
    assert_same(evaluate(file, root)["pose"], theirs, theirs["obj_000001"].keys(), mean="mean_asymmetric")
