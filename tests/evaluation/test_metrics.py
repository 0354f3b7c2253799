import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from mvdet.errors import MvdetError
from mvdet.evaluation.matching import Target
from mvdet.evaluation.metrics import score
from mvdet.evaluation.poses import ObjectModel, pose_error, symmetries
from mvdet.evaluation.precision import area_ap, eleven_point_ap
from mvdet.evaluation.viewpoints import flip_kind
from mvdet.evaluation.worst_cases import worst_cases
from mvdet.io.detections import write_bop_results
from mvdet.io.records import Annotation, Camera, Detection, Photo, PhotoSet


def box(slot, shift=0):
    return (100 * slot + shift, 0, 40, 40)


def one_photo(*labels, **fields):
    photo = Photo(Path("a.jpg"), "images/a.jpg", 7, labels, Camera(500, 500, 320, 240))
    return PhotoSet((photo,), {"car": 3, "bus": 4}, **{"format": "coco", **fields})


def found(bbox, confidence, category="car", file_name="a.png", **fields):
    return Detection(file_name, 1, category, 1, confidence, bbox, **fields)


def car_row(section, detections, truth):
    return score(detections, truth).metrics[section]["classes"]["car"]


def test_known_average_precisions():
    hits = [True, False, True]
    assert eleven_point_ap(hits, 4) == pytest.approx((3 + 3 * 2 / 3) / 11)
    assert area_ap(hits, 4) == pytest.approx((1 + 2 / 3) / 4)
    assert eleven_point_ap([], 4) == area_ap([], 4) == 0


@given(st.lists(st.booleans()))
def test_a_false_detection_never_raises_ap(hits):
    for ap in (eleven_point_ap, area_ap):
        total = sum(hits) + 1
        assert 0 <= ap([False, *hits], total) <= ap(hits, total) == pytest.approx(ap([*hits, False], total))


def test_each_kind_of_error_and_what_it_costs():
    truth = one_photo(*(Annotation("car", box(slot)) for slot in range(4)), Annotation("bus", box(4)))
    boxes = [box(0), box(0, 1), box(1, 20), box(4), box(9), box(2)]
    evaluation = score([found(bbox, 1 - rank / 10) for rank, bbox in enumerate(boxes)], truth)
    outcomes = [verdict.outcome for verdict in evaluation.results["car"].verdicts]
    assert outcomes == ["hit", "duplicate", "localisation", "confusion", "background", "hit"]
    removed = 3 * (2 / 5 - 2 / 6) / 11
    expected = {
        "localisation": 2 / 11,
        "missed": 1 / 11,
        "duplicate": removed,
        "confusion": removed,
        "background": removed,
    }
    assert evaluation.metrics["ap_lost"]["mean"] == pytest.approx(expected, abs=1e-5)
    assert (evaluation.metrics["precision"], evaluation.metrics["recall"]) == pytest.approx((1 / 3, 1 / 2), abs=1e-5)


def test_difficult_objects_and_crowds_count_neither_way():
    crowd = Annotation("car", (200, 0, 200, 100), crowd=True)
    truth = one_photo(Annotation("car", box(0)), Annotation("car", box(1), difficult=True), crowd)
    row = car_row("detection", [found(box(1), 0.9), found(box(2), 0.8), found(box(3), 0.7), found(box(0), 0.1)], truth)
    assert (row["n"], row["ap"], row["ap_area"], row["coco_ap"]) == (1, 1, 1, 1)


def test_coco_ap_rewards_tight_boxes():
    row = car_row("detection", [found(box(0, 9), 1)], one_photo(Annotation("car", box(0))))  # IoU 0.63
    assert (row["coco_ap"], row["coco_ap50"], row["coco_ap75"]) == (0.3, 1, 0)


def test_sizes_are_scored_apart():
    truth = one_photo(Annotation("car", (0, 0, 10, 10)), Annotation("car", (50, 0, 200, 200)))
    row = car_row("by_size", [found((500, 0, 9, 9), 1), found((50, 0, 200, 200), 0.5)], truth)
    assert (row["small"], row["medium"], row["large"]) == (0, None, 1)


def test_viewpoints():
    truth = one_photo(*(Annotation("car", box(slot), azimuth=355, elevation=0) for slot in range(3)))
    detections = [found(box(0), 0.9, azimuth=15), found(box(1), 0.8, azimuth=175)]
    row = car_row("viewpoint", detections, truth)
    assert (row["n"], row["views"], row["view4"], row["median"]) == (3, 2, 0.5, 180)
    assert [row[key] for key in ("acc30", "avp4", "avp8", "avp24")] == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=1e-5)
    assert car_row("flips", detections, truth)["front_back"] == 0.5


@pytest.mark.parametrize(
    ("truth", "guess", "kind"),
    [(30, 60, "right"), (30, 210, "front_back"), (30, 150, "front_back"), (40, 320, "mirror"),
     (90, 270, "mirror"), (0, 180, "front_back"), (0, 90, "other"), (0, None, "other")],
)  # fmt: skip
def test_flips(truth, guess, kind):
    assert flip_kind(truth, guess) == kind


def test_photos_with_one_stem_are_told_apart_by_their_folders():
    photos = [Photo(Path(), f"test/{n}/rgb/a.png", n, (Annotation("car", box(n)),)) for n in (1, 2)]
    detections = [found(box(n), 0.5, file_name=f"{n}\\rgb\\a.png") for n in (2, 1)]
    assert score(detections, PhotoSet(tuple(photos))).metrics["precision"] == 1
    assert score(detections, PhotoSet(tuple(photos[:1]))).metrics["detections_elsewhere"] == 1
    with pytest.raises(MvdetError, match="could belong to"):
        score([found(box(1), 0.5)], PhotoSet(tuple(photos)))


def test_plain_coco_results_go_by_their_ids():
    detection = Detection("", 7, "", 3, 0.5, box(0))
    assert car_row("detection", [detection], one_photo(Annotation("car", box(0))))["ap"] == 1


def test_mismatched_inputs_are_named():
    truth = one_photo(Annotation("car", box(0)))
    with pytest.raises(MvdetError, match="check the split"):
        score([found(box(0), 1, file_name="b.jpg")], truth)
    with pytest.raises(MvdetError, match="no object of class auto; its classes are car, bus"):
        score([found(box(0), 1, "auto")], truth)
    metrics = score([], truth).metrics
    assert metrics["detection"]["mean"]["ap"] == 0 and metrics["classes_without_objects"] == ["bus"]


def pose_row(folder, info, labels, detections):
    trimesh.creation.box([60, 80, 0.01]).export(folder / "obj_000001.ply")
    (folder / "models_info.json").write_text(json.dumps({"1": {"diameter": 100, **info}}))
    return score(detections, one_photo(*labels, models=folder)).metrics["pose"]["classes"]["obj_000001"]


def posed(degrees=0, x=0):
    rotation = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    return found(box(0), 0.5, "obj_000001", R=tuple(rotation.ravel()), t=(x, 0, 1000))


OBJECT = Annotation("obj_000001", box(0), R=posed().R, t=posed().t)
HALF_TURN = {"symmetries_discrete": [np.diag([-1, -1, 1, 1]).ravel().tolist()]}
ANY_TURN = {"symmetries_continuous": [{"axis": [0, 0, 1], "offset": [0, 0, 0]}]}


@pytest.mark.parametrize(
    ("info", "estimate", "expected"),
    [
        # 22 mm is 0.22 diameters and 11 px: within 6 of the MSSD thresholds and 8 of the MSPD ones.
        ({}, posed(x=22), {"median_degrees": 0, "median_diameters": 0.22, "add": 0, "mssd": 0.6, "mspd": 0.8}),
        ({}, posed(180), {"median_degrees": 180, "add": 0, "mssd": 0}),
        (HALF_TURN, posed(180), {"median_degrees": 0, "add": 1, "mssd": 1, "mspd": 1}),
        (ANY_TURN, posed(80), {"median_degrees": 0, "mssd": 1, "mspd": 1}),
        ({}, replace(posed(), R=None), {"median_degrees": 180, "median_diameters": 10, "mssd": 0}),
    ],
)
def test_pose_errors(tmp_path, info, estimate, expected):
    row = pose_row(tmp_path, info, [OBJECT], [estimate])
    assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-3)


def test_a_wrong_pose_is_shown_beside_the_labelled_one(tmp_path):
    pose_row(tmp_path, {}, [OBJECT], [posed()])
    scored = score([posed(x=40)], one_photo(OBJECT, models=tmp_path))
    ((case,),) = worst_cases(scored.results["obj_000001"], scored.pose_errors, 6).values()
    assert case.caption == "0° and 0.40 diameters off"
    assert np.ravel([case.label.box3d[0], case.detection.box3d[0]]) == pytest.approx([305, 220, 325, 220], abs=0.01)


def test_several_instances_each_get_their_own_estimate(tmp_path):
    labels = [OBJECT, replace(OBJECT, t=(300, 0, 1000), visible=0.6)]
    row = pose_row(tmp_path, {}, labels, [posed(x=300), posed()])
    assert (row["n"], row["n_occluded"], row["add"], row["occluded_within_15"]) == (1, 1, 1, 1)


def test_a_false_estimate_does_not_take_an_object_from_a_true_one(tmp_path):
    labels = [OBJECT, replace(OBJECT, t=(300, 0, 1000))]
    assert pose_row(tmp_path, {}, labels, [replace(posed(x=-200), score=0.9), posed()])["add"] == 0.5


def test_the_pooled_row_weighs_objects_and_the_mean_classes(tmp_path):
    for number in (1, 2):
        trimesh.creation.box([60, 80, 10]).export(tmp_path / f"obj_00000{number}.ply")
    (tmp_path / "models_info.json").write_text(json.dumps({n: {"diameter": 100} for n in (1, 2)}))
    truth = one_photo(OBJECT, *[replace(OBJECT, category="obj_000002")] * 3, models=tmp_path)
    pose = score([posed()], truth, ["obj_000001", "obj_000002"]).metrics["pose"]
    assert (pose["mean"]["mssd"], pose["pooled"]["mssd"], pose["pooled"]["n_all"]) == (0.5, 0.25, 4)


@pytest.mark.parametrize("seed", range(4))
def test_symmetric_errors_equal_a_search_of_every_twin_and_vertex(seed):
    random, offset = np.random.default_rng(seed), np.array([5.0, -3, 0])
    flip = [[1, 0, 0, 0], [0, -1, 0, -6], [0, 0, -1, 0], [0, 0, 0, 1]]
    info = {"symmetries_discrete": [flip], "symmetries_continuous": [{"axis": [0, 0, 2], "offset": offset}]}
    points = random.uniform(-30, 30, (400, 3))
    true, guess = Rotation.random(2, seed)
    label = replace(OBJECT, R=tuple(true.as_matrix().ravel()))
    estimate = replace(posed(x=9), R=tuple(guess.as_matrix().ravel()))
    error = pose_error(Target(one_photo().photos[0], label), estimate, ObjectModel(points, 100, symmetries(info)))

    turns = Rotation.from_rotvec(np.outer(np.arange(315) * 2 * np.pi / 315, [0, 0, 1]))
    shapes = [
        turn.apply(some - offset) + offset for some in (points, points * [1, -1, -1] - [0, 6, 0]) for turn in turns
    ]
    twins, guessed = np.array([true.apply(shape) + label.t for shape in shapes]), guess.apply(points) + estimate.t
    shifts = 500 * (twins[..., :2] / twins[..., 2:] - guessed[:, :2] / guessed[:, 2:])
    assert error.mssd == pytest.approx(np.linalg.norm(twins - guessed, axis=-1).max(1).min())
    assert error.mspd == pytest.approx(np.linalg.norm(shifts, axis=-1).max(1).min())
    assert error.add == pytest.approx(cdist(twins[0], guessed).min(1).mean())


def test_bop_results_name_the_scene_when_the_input_is_its_own_folder(tmp_path):
    photo = Photo(tmp_path / "test/000048/rgb/000017.png", "rgb/000017.png", 1)
    write_bop_results(tmp_path / "a.csv", [replace(posed(), file_name=photo.file_name)], [photo])
    assert (tmp_path / "a.csv").read_text().splitlines()[1].startswith("48,17,1,0.5,")
