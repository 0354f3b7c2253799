import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from pycocotools import mask as rle
from torch.nn.functional import interpolate

from mvdet.commands.launch import launch
from mvdet.errors import MvdetError
from mvdet.io.model_folder import save_model
from mvdet.io.photos import read_photo, write_picture
from mvdet.io.sets import open_set
from mvdet.pipelines.settings import DataSettings
from mvdet.pipelines.train import train
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.potemkin.examples import read_object, render_objects
from mvdet.potemkin.filling import remove_objects
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.potemkin.storage import load_potemkin, save_potemkin
from mvdet.potemkin.synthesis import plan_views, virtual_views
from mvdet.render.shapes.builtin import make_shape

QUICK = PotemkinSettings(steps=4, cache=None)


def encoded(mask):
    code = rle.encode(np.asfortranarray(mask.numpy(), np.uint8))
    return code | {"counts": code["counts"].decode()}


@pytest.fixture
def photo_set(tmp_path, ring):
    """One chair from three views on white, the first two with part labels, as COCO."""
    mesh = make_shape("chair", 0)
    real, images, labels = render_objects(mesh, ring[[1, 2, 4]], 128), [], []
    for n, (azimuth, elevation, _) in enumerate(real.views.tolist()):
        write_picture(tmp_path / "set" / f"{n}.png", real.pictures[n])
        images.append({"id": n + 1, "file_name": f"{n}.png", "width": 128, "height": 128})
        label = {"id": n + 1, "image_id": n + 1, "category_id": 1, "bbox": [20, 0, 90, 128], "instance": "mine"}
        label |= {"azimuth": azimuth, "elevation": elevation, "segmentation": encoded(real.masks[n])}
        parts = {name: encoded(real.parts[n] == part) for part, name in enumerate(mesh.part_names)}
        labels.append(label | ({"parts": parts} if n < 2 else {}))
    coco = {"images": images, "annotations": labels, "categories": [{"id": 1, "name": "chair"}]}
    path = tmp_path / "set" / "annotations.json"
    path.write_text(json.dumps(coco))
    return path


def edit(path, change):
    coco = json.loads(path.read_text())
    change(coco)
    path.write_text(json.dumps(coco))


def fit(out, **data):
    return train(TrainSettings(str(out), DataSettings(**data), "potemkin", potemkin_fit=QUICK, device="cpu"))


def first_object(path):
    photo = open_set(path).photos[0]
    return photo, photo.annotations[0]


def test_training_writes_a_model_and_its_pictures(photo_set, tmp_path):
    folder = fit(tmp_path / "model", photos=str(photo_set))
    model = load_potemkin(folder)
    assert (model.kind, model.category, model.part_names[:2]) == ("layered", "chair", ("back", "seat"))
    assert all(read_photo(folder / name).float().std() > 10 for name in ("skeleton.png", "views.png"))


@pytest.mark.parametrize(("variant", "parts"), [("basic", 6), ("global", 1)])
def test_the_command_with_a_variant_and_listed_views(photo_set, tmp_path, variant, parts):
    keys = ["views=[[30,20],[60,20.5],[90,20],[120,20]]", "cache=null", "steps=2"]
    arguments = [f"experiment=potemkin_{variant}", f"data.photos={photo_set}", f"out={tmp_path / 'model'}"]
    assert launch("train", [*arguments, *(f"potemkin_fit.{key}" for key in keys)]) == 0
    model = load_potemkin(tmp_path / "model")
    assert (len(model.bins), len(model.part_names)) == (4, parts)


def test_photos_take_their_parts_from_a_mesh(photo_set, tmp_path):
    edit(photo_set, lambda coco: [label.pop("parts", None) for label in coco["annotations"]])
    mesh = make_shape("chair", 1)
    lines = [f"v {x} {y} {z}" for x, y, z in mesh.vertices.tolist()] + [
        f"f {a} {b} {c}" for a, b, c in (mesh.faces + 1).tolist()
    ]
    (tmp_path / "chair.obj").write_text("\n".join(lines))
    model = load_potemkin(fit(tmp_path / "model", photos=str(photo_set), cad=str(tmp_path / "chair.obj")))
    assert (model.kind, len(model.part_names), len(model.bins)) == ("blended", 6, 32)
    assert next(virtual_views(model, *first_object(photo_set))).masks.flatten(1).any(1).all()


def test_an_unusable_photo_is_named_and_left_out(photo_set, tmp_path, caplog):
    edit(photo_set, lambda coco: coco["annotations"][2].pop("azimuth"))
    fit(tmp_path / "model", photos=str(photo_set))
    assert "2.png: chair 3 has no viewpoint" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda coco: [label.pop("azimuth") for label in coco["annotations"]], r"0\.png: chair 1 has no viewpoint"),
        (lambda coco: coco["annotations"][1].pop("parts"), r"0\.png: all the part labels are seen along one axis"),
        (
            lambda coco: (
                coco["categories"].append({"id": 2, "name": "stool"}),
                coco["annotations"][0].update(category_id=2),
            ),
            r"data.classes=\[chair\]",
        ),
    ],
)
def test_sets_that_cannot_be_fitted(photo_set, tmp_path, change, message):
    edit(photo_set, change)
    with pytest.raises(MvdetError, match=message):
        fit(tmp_path / "model", photos=str(photo_set))
    assert not (tmp_path / "model").exists()


def test_a_saved_model_turns_alike(either, tmp_path):
    model, real = either
    save_potemkin(model, tmp_path)
    before, after = (one.draw(one.prepare(real[1:2]), real.views[2:3]) for one in (model, load_potemkin(tmp_path)))
    assert before.colour.equal(after.colour)


def test_another_kind_of_model_is_refused(tmp_path):
    save_model(tmp_path, "hog", {}, {}, {})
    with pytest.raises(MvdetError, match="method=potemkin"):
        load_potemkin(tmp_path)


def test_virtual_views_with_their_labels(chairs, photo_set):
    def red(count, size):
        return torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(count, 3, *size)

    batches = list(virtual_views(chairs[0], *first_object(photo_set), backgrounds=red, batch=3))
    azimuths = torch.cat([batch.views[:, 0] for batch in batches]).round().tolist()
    assert sorted(azimuths) == [0, 60, 300, 330]
    assert torch.cat([batch.mirrored for batch in batches]).tolist() == [azimuth > 180 for azimuth in azimuths]
    made = batches[0]
    assert (made.pictures[:, 0][made.alpha[:, 0] == 0] == 1).all()
    assert ((made.boxes[:, 3] - made.boxes[:, 1]) > 100).all()
    assert made.parts.unique().tolist() == [-1, 0, 1, 2, 3, 4, 5]


def test_planned_views_keep_the_photos_height_and_roll(chairs):
    views, _ = plan_views(chairs[0], torch.tensor([36.0, 26, -4]), mirror=False)
    assert sorted(views.tolist()) == [[0, 26, -4], [60, 26, -4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": None, "parts": {}}, "no outline"),
        ({"azimuth": None}, "no viewpoint"),
        ({"azimuth": float("nan")}, "impossible viewpoint"),
        ({"elevation": 80.0}, "from the model's nearest view"),
        ({"mask": lambda: np.zeros((128, 128), bool)}, "empty"),
        ({"mask": lambda: np.ones((64, 64), bool)}, "another size"),
    ],
)
def test_an_object_that_cannot_be_turned_names_its_file(chairs, photo_set, change, message):
    photo, label = first_object(photo_set)
    with pytest.raises(MvdetError, match=rf"0\.png: .*{message}"):
        next(virtual_views(chairs[0], photo, replace(label, **change)))


def test_specks_are_dropped_and_large_photos_shrunk(photo_set):
    photo, label = first_object(photo_set)
    specked = label.mask().copy()
    specked[0, 0] = True
    assert not read_object(photo, replace(label, mask=lambda: specked), (), 640).masks[0, 0, 0]
    small = read_object(photo, label, tuple(label.parts), 64)
    assert small.pictures.shape == (1, 3, 64, 64)
    assert ((small.parts >= 0) == small.masks).all()


def test_a_removed_object_leaves_the_horizon():
    scene = interpolate(torch.tensor([0.9, 0.2]).view(1, 1, 2, 1), (64, 96)).repeat(1, 3, 1, 1)
    masks = torch.zeros(1, 64, 96, dtype=torch.bool)
    masks[:, 20:44, 36:60] = True
    torch.testing.assert_close(remove_objects(scene.masked_fill(masks[:, None], 0), masks), scene, atol=0.02, rtol=0)
