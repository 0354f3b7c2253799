import json
import os
from collections import Counter
from dataclasses import replace

import pytest
import torch

from mvdet.commands.main import main
from mvdet.errors import MvdetError
from mvdet.io.photos import read_photo
from mvdet.io.sets import open_set
from mvdet.pipelines.settings import DataSettings
from mvdet.pipelines.synthesis import run
from mvdet.pipelines.synthesis.plan import Plan
from mvdet.pipelines.synthesis.run import synthesise
from mvdet.pipelines.synthesis.settings import SynthSettings, TurnSettings
from mvdet.potemkin.storage import load_potemkin
from mvdet.potemkin.synthesis import virtual_views


@pytest.fixture
def turning(tmp_path, potemkin, photo_set):
    def make(edit=lambda rows: None, **changes):
        data = DataSettings(photos=str(photo_set(edit)))
        return replace(SynthSettings(str(tmp_path / "out"), data, str(potemkin), device="cpu"), **changes)

    return make


def test_each_virtual_view_is_written_with_its_source_mask_and_parts(turning):
    settings = turning()
    made, model = open_set(synthesise(settings).path), load_potemkin(settings.model)
    written = {(a.source_annotation_id, a.azimuth): (photo, a) for photo in made.photos for a in photo.annotations}
    assert len(written) == len(made.photos) and {(10, 90), (20, 45), (20, 135), (30, 90)} <= written.keys()
    for source in open_set(settings.data.photos).photos:
        (views,) = virtual_views(model, source, source.annotations[0])
        for picture, parts, view in zip(views.pictures, views.parts.numpy(), views.views.tolist(), strict=True):
            photo, label = written.pop((source.annotations[0].id, view[0]))
            assert (read_photo(photo.path) / 255 - picture).abs().mean() < 0.01
            assert (label.mask() == (parts >= 0)).all() and label.parts
            assert all((part() == (parts == model.part_names.index(name))).all() for name, part in label.parts.items())
    assert not written
    image = json.loads((made.photos[0].path.parents[1] / "annotations.json").read_text())["images"][0]
    assert image["source_file_name"] == "1.png"


def test_count_is_shared_among_the_objects(turning):
    made = open_set(synthesise(turning(count=7, format="voc")).path)
    assert sorted(Counter(photo.path.stem[:14] for photo in made.photos).values()) == [2, 2, 3]


def test_listed_views_are_made_where_they_can_be_reached(turning):
    result = synthesise(turning(turn=TurnSettings(views=[[10, 0]], mirror=False)))
    labels = [label for photo in open_set(result.path).photos for label in photo.annotations]
    assert [(label.source_annotation_id, label.azimuth) for label in labels] == [(10, 10)]
    assert len(result.skipped) == 2 and "2.png" in result.skipped[0] and "turn.views" in result.skipped[0]


def test_unusable_photos_are_named_and_the_rest_are_finished(turning, caplog):
    def spoil(rows):
        rows.append({**rows[0], "id": 11, "segmentation": None, "bbox": [0, 0, 9, 9]})
        del rows[1]["azimuth"]

    settings = turning(spoil)
    os.truncate(f"{settings.data.photos}/3.png", 40)
    assert main(["synth", f"model={settings.model}", f"data.photos={settings.data.photos}", f"out={settings.out}"]) == 3
    with open(f"{settings.out}/run.json") as file:
        skipped = json.load(file)["skipped"]
    for line, words in zip(skipped, [("1.png", "outline"), ("2.png", "viewpoint"), ("3.png", "readable")], strict=True):
        assert all(word in line for word in words) and line in caplog.text
    assert {photo.annotations[0].source_annotation_id for photo in open_set(settings.out).photos} == {10}


def test_nothing_is_written_if_no_photo_can_be_used(turning, tmp_path):
    with pytest.raises(MvdetError, match=r"1\.png.*no viewpoint"):
        synthesise(turning(lambda rows: [row.pop("azimuth") for row in rows]))
    settings = turning()
    for number in (1, 2, 3):
        os.truncate(tmp_path / f"set/{number}.png", 40)
    with pytest.raises(MvdetError, match="not readable"):
        synthesise(settings)
    assert os.listdir(tmp_path) == ["set"]


def test_other_objects_keep_their_labels_in_their_own_photo(turning, inputs, tmp_path):
    def add_signs(rows):
        sign = {"image_id": 2, "category_id": 9}
        rows[:] = [
            rows[1],
            {**sign, "id": 1, "bbox": [6, 3, 30, 18]},
            {**sign, "id": 2, "segmentation": [[39, 0, 57, 0, 57, 96, 39, 96]]},
            {**sign, "id": 3, "bbox": [47, 49, 2, 2]},
        ]

    settings = turning(add_signs, turn=TurnSettings(views=[[45, 0]], max_side=64))
    (photo,) = open_set(synthesise(settings).path).photos
    car, clear, behind = photo.annotations
    assert (clear.category, clear.bbox, clear.mask, clear.source_annotation_id) == ("sign", (4, 2, 20, 12), None, None)
    assert behind.bbox == (26, 0, 12, 64)
    assert (behind.mask()[:, 26:38] == ~car.mask()[:, 26:38]).all()
    assert read_photo(photo.path)[:, :4].min() > 240

    data = replace(settings.data, backgrounds=str(inputs / "backgrounds"))
    (photo,) = open_set(synthesise(replace(settings, data=data, out=str(tmp_path / "moved"))).path).photos
    assert len(photo.annotations) == 1 and read_photo(photo.path)[0, :4].max() < 100


def test_both_sources_make_one_set_whatever_the_shards(turning, settings, catalogue, contents, tmp_path):
    photos = turning()
    data = replace(settings("").data, photos=photos.data.photos)
    both = settings(tmp_path / "whole", data=data, model=photos.model, count=5, format="yolo")
    made = open_set(synthesise(both, catalogue).path)
    assert list(made.categories) == [*catalogue.names, "sign"]
    assert [photo.camera is not None for photo in made.photos] == [True] * 5 + [False] * 5
    assert {label.category for photo in made.photos[5:] for label in photo.annotations} == {"car"}
    for shard in (1, 0):
        synthesise(replace(both, out=str(tmp_path / "shards"), shard=shard, shards=2), catalogue)
    assert contents(tmp_path / "shards") == contents(tmp_path / "whole")


def test_pipelined_run_writes_the_same_scenes_and_views(turning, settings, catalogue, contents, tmp_path, monkeypatch):
    photos = turning()
    data = replace(settings("").data, photos=photos.data.photos)
    both = settings(tmp_path / "expected", data=data, model=photos.model, count=5)
    expected = contents(synthesise(both, catalogue).path)
    monkeypatch.setattr(run, "PIPELINED_DEVICE_TYPES", ("cpu",))
    assert contents(synthesise(replace(both, out=str(tmp_path / "actual")), catalogue).path) == expected


def test_a_changed_photo_is_another_run(turning, tmp_path):
    settings = turning()
    keys = [Plan(settings, None, torch.device("cpu")).key for _ in range(2)]
    os.utime(tmp_path / "set/2.png", (0, 0))
    assert keys[0] == keys[1] != Plan(settings, None, torch.device("cpu")).key


def test_a_class_is_turned_only_by_its_own_model_or_on_request(turning):
    settings = turning(lambda rows: [row.update(category_id=9) for row in rows], count=1)
    signs = replace(settings, data=replace(settings.data, classes=["sign"]))
    with pytest.raises(MvdetError, match=r"no class 'car'.*turn\.category=sign"):
        synthesise(signs)
    assert synthesise(replace(signs, turn=TurnSettings(category="sign"))).objects == 1
    with pytest.raises(MvdetError, match="format=bop needs meshes"):
        replace(settings, format="bop")


@pytest.mark.parametrize(("keys", "count"), [({"shots": 2}, 2), ({"azimuths": [90]}, 1)])
def test_shots_and_azimuths_choose_what_is_turned(turning, keys, count):
    settings = turning()
    plan = Plan(replace(settings, data=replace(settings.data, **keys)), None, torch.device("cpu"))
    assert len(plan.sources) == count
