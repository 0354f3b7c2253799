import math
import pickle
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from mvdet.commands.main import main
from mvdet.errors import MvdetError
from mvdet.io.sets import open_set
from mvdet.pipelines.synthesis.cad_scenes import CadScenes
from mvdet.pipelines.synthesis.datasets import SceneDataset, VirtualDataset
from mvdet.pipelines.synthesis.run import synthesise
from mvdet.pipelines.synthesis.targets import collate
from mvdet.pipelines.synthesis.transforms import AddObjects, TurnObjects
from mvdet.pipelines.synthesis.virtual_photos import VirtualPhotos
from mvdet.potemkin.storage import load_potemkin
from mvdet.render.backdrops import Backdrops

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def scenes(catalogue, settings, inputs):
    return CadScenes(catalogue, Backdrops.from_photos(inputs / "backgrounds"), settings("").scene)


@pytest.fixture
def virtual(potemkin, photo_set):
    return VirtualDataset(VirtualPhotos(load_potemkin(potemkin), open_set(photo_set())), classes=["chair", "car"])


def check_boxes(target):
    assert len({len(values) for values in target.values()}) == 1
    assert target["masks"].sum(0).max() <= 1
    assert torch.equal(target["boxes"], masks_to_boxes(target["masks"]) + torch.tensor([0, 0, 1, 1]))


def test_the_data_set_holds_what_synth_writes(tmp_path, scenes, settings, catalogue):
    written = open_set(synthesise(settings(tmp_path, count=3, batch=1), catalogue).path)
    for (picture, target), photo in zip(SceneDataset(scenes, 3), written.photos, strict=True):
        assert picture.shape == (3, 96, 128) and 0 <= picture.min() < picture.max() <= 1
        assert target["labels"].tolist() == [written.categories[label.category] for label in photo.annotations]
        assert target["views"][:, 0].tolist() == pytest.approx([label.azimuth for label in photo.annotations])
        assert all((ours.numpy() == a.mask()).all() for ours, a in zip(target["masks"], photo.annotations, strict=True))
        check_boxes(target)


def test_workers_make_the_same_items_and_follow_the_epoch(scenes):
    dataset, seen = SceneDataset(pickle.loads(pickle.dumps(scenes)), 4), []
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=True, collate_fn=collate)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        pictures = [picture for batch, _ in loader for picture in batch]
        assert all((ours - theirs).abs().max() < 0.01 for ours, (theirs, _) in zip(pictures, dataset, strict=True))
        seen += pictures
    assert len({float(picture.sum()) for picture in seen}) == 8


def test_virtual_views_pass_through_workers_and_torchvisions_transforms(virtual):
    pictures, targets = next(iter(DataLoader(virtual, 4, num_workers=1, collate_fn=collate)))
    assert len({float(target["views"][0, 0]) for target in targets}) == 4
    assert all(target["labels"].tolist() == [2] for target in targets)
    picture, target = v2.RandomHorizontalFlip(1)(pictures[0], targets[0])
    assert torch.equal(picture, pictures[0].flip(-1))
    check_boxes(target)


def test_added_objects_hide_what_was_there(scenes):
    pictures, targets = collate(list(SceneDataset(scenes, 6)))
    batch = torch.stack(pictures)
    results, changed = AddObjects(scenes, ["dog", *scenes.classes], chance=1)(batch, targets)
    assert results.shape == batch.shape and torch.equal(batch, torch.stack(pictures))
    for before, after in zip(targets, changed, strict=True):
        check_boxes(before), check_boxes(after)
        assert after["labels"][-1] in (2, 3)
    assert sum(len(t["labels"]) for t in changed) > sum(len(t["labels"]) for t in targets)
    assert any(
        after["masks"][0].sum() < before["masks"][0].sum() for before, after in zip(targets, changed, strict=True)
    )


def test_targets_of_boxes_alone_keep_their_form(scenes):
    pictures = [torch.rand(3, 60, 80), torch.rand(3, 64, 48, dtype=torch.float64)]
    targets = [
        {"boxes": torch.tensor([[0.5, 0.5, 79.5, 59.5]]), "labels": torch.tensor([9]), "image_id": 4},
        {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long), "image_id": 5},
    ]
    results, changed = AddObjects(scenes, chance=1)(pictures, targets)
    assert [(p.shape, p.dtype) for p in results] == [(p.shape, p.dtype) for p in pictures]
    assert [(t.keys(), t["image_id"]) for t in changed] == [(t.keys(), t["image_id"]) for t in targets]
    assert changed[0]["boxes"][0].tolist() == [0.5, 0.5, 79.5, 59.5] and changed[0]["labels"][0] == 9
    assert len(changed[1]["boxes"]) == len(changed[1]["labels"]) > 0
    assert AddObjects(scenes)(torch.zeros(0, 3, 8, 8), [])[0].shape == (0, 3, 8, 8)
    with pytest.raises(MvdetError, match="floats"):
        AddObjects(scenes)([pictures[0].byte()], targets[:1])


def test_turned_objects_get_new_labels(virtual):
    pictures, targets = collate([item for item in virtual if item[1]["views"][0, 0] in (45, 90, 135)][:3])
    targets[2]["views"] = torch.full((1, 3), math.nan)
    results, changed = TurnObjects(virtual.photos.model, label=2, chance=1)(torch.stack(pictures), targets)
    for index in range(2):
        check_boxes(changed[index])
        assert changed[index]["labels"].tolist() == [2]
        assert (changed[index]["views"] - targets[index]["views"]).abs().max() > 40
        drawn = results[index].amin(0) < 0.8
        assert (drawn & ~changed[index]["masks"][0].bool()).sum() < 0.1 * drawn.sum()
    assert torch.equal(results[2], pictures[2]) and changed[2] is targets[2]


def test_the_example_trains_a_torchvision_detector():
    example = runpy.run_path(str(ROOT / "examples/training_loop.py"))
    losses = example["train"](steps=2, batch=2, workers=0)
    assert len(losses) == 2 and all(map(math.isfinite, losses))


def test_the_manuals_code_runs(tmp_path, monkeypatch, inputs, potemkin, photo_set):
    links = {"meshes": inputs / "cad", "photos": inputs / "backgrounds", "car_model": potemkin, "cars": photo_set()}
    for name, folder in links.items():
        (tmp_path / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/synthesis.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert len(names["pictures"]) == len(names["targets"]) == 2
    commands = re.findall(r"^mvdet (synth .*)", page, re.MULTILINE)
    for command in commands:
        assert main([*command.split(), "count=5", "scene.width=64", "scene.height=64", "overwrite=true"]) == 0
    assert [len(open_set(name).photos) for name in ("scenes", "views", "both")] == [5, 5, 10]
