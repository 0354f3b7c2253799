import csv
from dataclasses import replace

import pytest
import torch

from mvdet.commands.main import main
from mvdet.errors import MvdetError
from mvdet.io.files import read_json, write_json
from mvdet.io.photos import write_picture
from mvdet.io.writers.labels import encode_mask
from mvdet.pipelines.experiments.cutouts import Cutout
from mvdet.pipelines.experiments.results import roc_areas, roc_curve
from mvdet.pipelines.experiments.settings import StudySettings
from mvdet.pipelines.experiments.subjects import CONDITIONS, REAL_ONLY, Subjects, among, load_subjects
from mvdet.pipelines.settings import DataSettings
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.potemkin.examples import render_objects
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.render.backdrops import Backdrops
from mvdet.render.draws import Draws
from mvdet.render.shapes.builtin import make_shape

AZIMUTHS = (45.0, 90.0)


@pytest.fixture(scope="module")
def turntable(tmp_path_factory):
    """Five cars from two views, the first with two parts and the last in a split of its own, and backgrounds."""
    folder, images, rows = tmp_path_factory.mktemp("turntable"), [], []
    for seed in range(5):
        cars = render_objects(make_shape("car", seed), torch.tensor([(a, 0, 0) for a in AZIMUTHS]), 112)
        for picture, mask, azimuth in zip(cars.pictures, cars.masks, AZIMUTHS, strict=True):
            number, upper = len(rows) + 1, torch.arange(112)[:, None] < 54
            write_picture(folder / f"set/{number}.png", picture)
            split = "test" if seed == 4 else "train"
            images.append({"id": number, "file_name": f"{number}.png", "width": 112, "height": 112, "split": split})
            row = {"id": number, "image_id": number, "category_id": 1, "azimuth": azimuth, "instance": seed}
            parts = {"cabin": mask & upper, "body": mask & ~upper} if seed == 0 else {}
            row["parts"] = {name: encode_mask(part.numpy()) for name, part in parts.items()}
            rows.append(row | {"segmentation": encode_mask(mask.numpy())})
    content = {"images": images, "annotations": rows, "categories": [{"id": 1, "name": "car"}]}
    write_json(folder / "set/annotations.json", content)
    for number, picture in enumerate(Backdrops.generated(4).sample(4, (24, 160), Draws(0))):
        write_picture(folder / f"backgrounds/{number}.png", picture)
    return folder


@pytest.fixture(scope="module")
def quick_fit(turntable):
    return {"steps": 0, "facets": 4, "parts": 2, "cache": str(turntable / "cache")}


@pytest.fixture
def study(turntable, quick_fit, tmp_path):
    def run(name, *keys):
        data = [f"data.photos={turntable}/set", f"data.backgrounds={turntable}/backgrounds"]
        fit = [f"potemkin_fit.{key}={value}" for key, value in quick_fit.items()]
        assert main(["train", f"experiment={name}", *data, *fit, "study.repeats=1", *keys, f"out={tmp_path}/out"]) == 0
        assert (tmp_path / "out/results.png").stat().st_size > 5000
        return list(csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()))

    return run


SMALL = ("study.azimuths=[45,90]", "study.real=[1,5]", "study.virtual=2", "study.tests=4")


def test_the_novel_view_study_has_five_conditions_and_no_row_that_the_photos_cannot_fill(study, capsys):
    rows = study("chiu_novel_view", *SMALL, "study.repeats=3")
    wanted = [(REAL_ONLY, "1", "0"), *((name, real, "2") for name in CONDITIONS for real in "01")]
    assert [(row["condition"], row["real"], row["virtual"]) for row in rows] == wanted
    assert all(float(row["roc_area"]) > 0.7 for row in rows)
    assert REAL_ONLY in capsys.readouterr().out


def test_the_multi_view_study_adds_a_pooled_recogniser(study):
    rows = study("chiu_multi_view", *SMALL)
    assert [row["condition"] for row in rows] == ["all views in one recogniser", REAL_ONLY, *CONDITIONS]
    assert all(float(row["roc_area"]) > 0.7 for row in rows)


def test_the_hog_study_keeps_each_run(study, tmp_path):
    rows = study("chiu_hog", "data.split=train", "data.validation=test", "hog.rounds=2")
    assert [row["condition"] for row in rows] == ["real photos", "real and virtual photos"]
    assert all(float(row["ap"]) > 0.5 for row in rows)
    for name, virtual in (("real-0", False), ("virtual-0", True)):
        config = read_json(tmp_path / "out" / name / "model.json")["config"]
        assert (config["virtual"], config["data"]["validation"]) == (virtual, None)
        assert {row["file_name"] for row in read_json(tmp_path / "out" / name / "detections.json")} == {
            "9.png",
            "10.png",
        }


def test_virtual_photos_come_from_other_views_and_need_no_part_labels(turntable, quick_fit):
    data = DataSettings(photos=str(turntable / "set"), instances=["1", "2", "3"])
    settings = TrainSettings(
        "", data, study=StudySettings(azimuths=[45, 90]), potemkin_fit=PotemkinSettings(**quick_fit)
    )
    subjects = load_subjects(settings, torch.device("cpu"), turn_all=True)
    assert list(subjects.virtual) == ["one global transform", "multi-primitive, found parts"]
    assert [[cutout.source for cutout in view] for view in subjects.real] == [[0, 2], [1, 3]]
    for views in subjects.virtual.values():
        assert [[cutout.source for cutout in view] for view in views] == [[1, 3], [0, 2]]
    with pytest.raises(MvdetError, match="no photo has the azimuth 200"):
        load_subjects(replace(settings, study=StudySettings(azimuths=[200])), torch.device("cpu"), True)
    with pytest.raises(MvdetError, match="three or more physical objects"):
        load_subjects(replace(settings, data=replace(data, instances=["1"])), torch.device("cpu"), True)


def test_folds_test_each_physical_object_once_and_never_train_on_it():
    owners = [0, 0, 1, 1, 2, 3, 3, 4]
    folds = list(Subjects([], {}, owners).folds(3, 0))
    assert sorted(photo for _, tested in folds for photo in tested) == list(range(8))
    assert not any({owners[n] for n in trained} & {owners[n] for n in tested} for trained, tested in folds)


def test_the_least_turned_photos_are_drawn_first():
    cutouts = [Cutout(torch.empty(0), source, turn) for source, turn in enumerate((45, 22, 45, 22, 10))]
    assert [cutout.turn for cutout in among(cutouts, {0, 1, 2, 3}, Draws(0))] == [22, 22, 45, 45]


def test_the_roc_of_a_known_case():
    objects, backgrounds = torch.tensor([3.0, 1]), torch.tensor([2.0, 1])
    assert roc_areas(objects[:, None], backgrounds[:, None]).item() == 0.625
    assert roc_curve(objects, backgrounds, torch.tensor([0, 0.5, 1])).tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("keys", [{"name": "other"}, {"real": [0]}, {"azimuths": []}, {"repeats": 0}])
def test_unusable_settings_are_named(keys):
    with pytest.raises(MvdetError, match=f"study.{next(iter(keys))}"):
        StudySettings(**keys)
