from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from pycocotools import mask as rle

from mvdet.io.files import write_json
from mvdet.io.photos import write_picture
from mvdet.pipelines.settings import DataSettings
from mvdet.pipelines.synthesis.settings import SynthSettings
from mvdet.potemkin.examples import mesh_examples, render_objects
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.potemkin.storage import save_potemkin
from mvdet.render.catalogue import Catalogue
from mvdet.render.layout import SceneSettings
from mvdet.render.shapes.builtin import make_shape


@pytest.fixture(scope="session")
def catalogue():
    """A class of two meshes, and a class of one that lies off its origin, on its side."""
    lying = torch.tensor([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
    chair = make_shape("chair", 0).moved(lying, torch.tensor([3.0, 1.0, -2.0]))
    cars = [make_shape("car", seed) for seed in range(2)]
    return Catalogue.of({"car": cars, "chair <&> 椅": [chair]}, {"car": [torch.eye(3)] * 2, "chair <&> 椅": [lying.T]})


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A folder with `cad/` and `backgrounds/`."""
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "cad").mkdir()
    trimesh.creation.box((0.1, 0.2, 0.3)).export(folder / "cad/box.glb")
    trimesh.creation.cone(20, 50).export(folder / "cad/cone.stl")
    write_picture(folder / "backgrounds/wall.png", torch.linspace(0, 1, 3 * 40 * 50).view(3, 40, 50))
    return folder


@pytest.fixture(scope="session")
def settings(inputs):
    """Makes the settings of a small run."""
    data, scene = DataSettings(backgrounds=str(inputs / "backgrounds")), SceneSettings(width=128, height=96)
    small = SynthSettings("", data, count=10, scene=replace(scene, object_size=[0.3, 0.9]), device="cpu")
    return lambda out, **changes: replace(small, out=str(out), **changes)


@pytest.fixture(scope="session")
def contents():
    """Reads every file of a folder."""
    return lambda folder: {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def potemkin(tmp_path_factory):
    """The folder of a model of built-in cars, with eight level views."""
    folder, views = tmp_path_factory.mktemp("model"), torch.tensor([[45.0 * step, 0, 0] for step in range(8)])
    examples = mesh_examples([make_shape("car", 0)], views, labelled=False)
    save_potemkin(fit_potemkin(examples, PotemkinSettings(steps=0, cache=None), "car"), folder)
    return folder


@pytest.fixture
def photo_set(tmp_path):
    """Makes a COCO set of one car at azimuths 45, 90 and 135, after `edit` has changed its annotations."""

    def make(edit=lambda rows: None):
        cars = render_objects(make_shape("car", 1), torch.tensor([[45.0, 0, 0], [90, 0, 0], [135, 0, 0]]), 96)
        images, rows = [], []
        for id, picture, mask, view in zip((1, 2, 3), cars.pictures, cars.masks, cars.views.tolist(), strict=True):
            write_picture(tmp_path / f"set/{id}.png", picture)
            images.append({"id": id, "file_name": f"{id}.png", "width": 96, "height": 96})
            outline = rle.encode(np.asfortranarray(mask.numpy(), np.uint8))
            outline["counts"] = outline["counts"].decode()
            rows.append({"id": 10 * id, "image_id": id, "category_id": 7, "segmentation": outline, "azimuth": view[0]})
        edit(rows)
        categories = [{"id": 7, "name": "Car"}, {"id": 9, "name": "sign"}]
        write_json(tmp_path / "set/annotations.json", {"images": images, "annotations": rows, "categories": categories})
        return tmp_path / "set"

    return make
