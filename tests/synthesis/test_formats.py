import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
import yaml
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.datasets import CocoDetection, VOCDetection, VOCSegmentation

from mvdet.geometry.boxes import box_of_mask
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import pose_to_view, rotation_angle, view_to_rotation
from mvdet.io.mesh_record import Mesh
from mvdet.io.sets import open_photos, open_set
from mvdet.io.writers import bop
from mvdet.pipelines.settings import DataSettings
from mvdet.pipelines.synthesis.run import synthesise
from mvdet.render.bank import MeshBank
from mvdet.render.renderer import render

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # pycocotools' own
SIZE = 96, 128


@pytest.fixture(scope="module")
def coco(tmp_path_factory, settings, catalogue):
    return synthesise(settings(tmp_path_factory.mktemp("coco")), catalogue).path


def labels_of(folder):
    return [label for photo in open_set(folder).photos for label in photo.annotations]


def draw(mesh, rotation, translation, camera, size=SIZE, shift=(0, 0)):
    matrix = intrinsics(torch.tensor([camera.fx]), torch.tensor([camera.cx + shift[0], camera.cy + shift[1]]))
    pose = torch.tensor(rotation).view(1, 3, 3), torch.tensor([translation])
    return render(MeshBank.pack([mesh]), torch.tensor([0]), *pose, matrix, size)


def test_pycocotools_reads_and_scores_coco(coco, catalogue):
    truth = COCO(coco / "annotations.json")
    assert [category["name"] for category in truth.cats.values()] == list(catalogue.names)
    assert len(truth.imgs) == 10 < len(truth.anns)
    for row in truth.anns.values():
        mask = truth.annToMask(row)
        assert rle.toBbox(row["segmentation"]).tolist() == row["bbox"]
        assert mask.sum() == row["area"] > 0
        assert (sum(rle.decode(part) for part in row["parts"].values()) == mask).all()
    found = [{**row, "score": 1.0} for row in truth.anns.values() if not row["iscrowd"]]
    scoring = COCOeval(truth, truth.loadRes(found), "segm")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


def test_torchvision_reads_coco(coco):
    pairs = list(CocoDetection(coco, coco / "annotations.json"))
    assert [picture.size for picture, _ in pairs] == [SIZE[::-1]] * 10
    assert sum(len(target) for _, target in pairs) == json.loads((coco / "run.json").read_text())["objects"]
    assert Image.open(coco / "contact_sheet.jpg").width > 1000


def test_coco_poses_place_the_users_own_mesh(coco, catalogue):
    shapes, checked = catalogue.shapes, 0
    own = catalogue.meshes[2].moved(shapes.axes[1].T, shapes.centres[1], float(shapes.radii[1]))
    assert torch.allclose(sum(own.bounds()) / 2, torch.tensor([3.0, 1.0, -2.0]), atol=1e-4)
    for photo in open_set(coco).photos:
        for label in (label for label in photo.annotations if label.category != "car"):
            whole, seen = draw(own, label.R, label.t, photo.camera).mask[0].numpy(), label.mask()
            assert (seen & ~whole).sum() <= 2
            assert seen.sum() / whole.sum() == pytest.approx(label.visible, abs=0.02)
            rotation = torch.tensor(label.R).view(3, 3)
            view = pose_to_view(rotation @ shapes.axes[1].T, rotation @ shapes.centres[1] + torch.tensor(label.t))
            written = torch.tensor([label.azimuth, label.elevation, label.roll])
            assert rotation_angle(view_to_rotation(view), view_to_rotation(written)) < 0.05
            checked += 1
    assert checked >= 5


def test_hidden_and_tiny_objects_are_labelled_as_difficult(tmp_path, settings, catalogue):
    scene = replace(settings("").scene, groups=6, object_size=[0.08, 0.9])
    labels = labels_of(synthesise(settings(tmp_path, scene=scene, parts=False), catalogue).path)
    hidden, tiny = [a for a in labels if a.visible < 0.25], [a for a in labels if max(a.bbox[2:]) < 16]
    assert hidden and tiny and all(label.difficult and label.crowd for label in hidden + tiny)
    assert sum(not label.difficult for label in labels) > len(labels) / 3
    assert not any(label.parts for label in labels)


def test_voc_holds_the_same_labels_as_coco(tmp_path, settings, catalogue, coco):
    out = synthesise(settings(tmp_path / "VOCdevkit/VOC2012", format="voc"), catalogue).path
    expected = labels_of(coco)
    objects = [row for _, target in VOCDetection(tmp_path) for row in target["annotation"]["object"]]
    assert [row["name"] for row in objects] == [label.category for label in expected]
    assert [int(row["bndbox"]["xmin"]) for row in objects] == [label.bbox[0] + 1 for label in expected]
    for (_, classes), photo in zip(VOCSegmentation(tmp_path), open_set(coco).photos, strict=True):
        painted = sum(label.mask() * (catalogue.names.index(label.category) + 1) for label in photo.annotations)
        assert (np.array(classes) == painted).all()
        assert classes.getpalette()[:12] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0]
    for ours, theirs in zip(labels_of(out), expected, strict=True):
        for key in ("category", "bbox", "azimuth", "elevation", "roll", "difficult", "instance"):
            assert getattr(ours, key) == getattr(theirs, key)
        assert (ours.mask() == theirs.mask()).all()
        assert ours.parts.keys() == theirs.parts.keys()
    assert len(open_photos(out).photos) == 10


@pytest.mark.parametrize("format", ["yolo", "yolo-seg"])
def test_yolo_holds_the_same_labels_as_coco(tmp_path, settings, catalogue, coco, format):
    out = synthesise(settings(tmp_path, format=format), catalogue).path
    assert yaml.safe_load((out / "data.yaml").read_bytes())["names"] == dict(enumerate(catalogue.names))
    assert (out / "annotations.json").read_bytes() == (coco / "annotations.json").read_bytes()
    rows = [line.split() for file in sorted(out.glob("labels/*.txt")) for line in file.read_text().splitlines()]
    assert all(len(row) == 5 if format == "yolo" else len(row) % 2 and len(row) >= 7 for row in rows)
    assert all(0 <= float(value) <= 1 for row in rows for value in row[1:])
    written = open_set(out / "labels")
    assert (written.format, len(written.photos)) == ("yolo", 10)
    for ours, theirs in zip(labels_of(out / "labels"), labels_of(coco), strict=True):
        assert ours.category == theirs.category
        assert ours.bbox == pytest.approx(theirs.bbox, abs=1e-3)
        if format == "yolo-seg":
            assert (ours.mask() != theirs.mask()).sum() <= 2 + 0.03 * theirs.mask().sum()


def test_bop_poses_and_models_redraw_its_masks_and_depth(tmp_path, settings, catalogue, monkeypatch):
    monkeypatch.setattr(bop, "FRAMES_PER_SCENE", 6)
    out = synthesise(settings(tmp_path, format="bop", unit="m"), catalogue).path
    written, cut = open_set(out), 0
    assert (written.format, len(written.photos), len(written.categories)) == ("bop", 10, 3)
    files = {name: trimesh.load(out / f"models/{name}.ply", process=False) for name in written.categories}
    meshes = {name: Mesh(torch.tensor(file.vertices).float(), torch.tensor(file.faces)) for name, file in files.items()}
    for photo in written.photos:
        scene, stem = photo.path.parents[1], photo.path.stem
        infos, lens = (
            json.loads((scene / f"scene_{n}.json").read_text())[str(int(stem))] for n in ("gt_info", "camera")
        )
        depth = np.array(Image.open(scene / f"depth/{stem}.png")) * lens["depth_scale"]
        for index, (label, info) in enumerate(zip(photo.annotations, infos, strict=True)):
            shot, seen = draw(meshes[label.category], label.R, label.t, photo.camera), label.mask()
            whole = np.array(Image.open(scene / f"mask/{stem}_{index:06d}.png")) > 0
            assert (shot.mask[0].numpy() != whole).sum() <= 3 and (seen & ~whole).sum() <= 2
            assert np.median(np.abs(shot.depth[0].numpy() - depth)[seen]) <= lens["depth_scale"]
            wide = draw(meshes[label.category], label.R, label.t, photo.camera, (640, 640), (256, 256)).mask[0]
            left, top, right, bottom = (box_of_mask(wide) - 256).tolist()
            assert label.bbox == pytest.approx((left, top, right - left, bottom - top), abs=3)
            assert info["px_count_visib"] == seen.sum()
            assert label.visible == pytest.approx(seen.sum() / int(wide.sum()), abs=0.06)
            cut += wide.sum() > whole.sum() + 3
    assert cut
    for number, info in json.loads((out / "models/models_info.json").read_text()).items():
        vertices = meshes[f"obj_{int(number):06d}"].vertices.double()
        assert info["diameter"] == pytest.approx(float(torch.pdist(vertices.unique(dim=0)).max()), rel=1e-4)
        assert [info[f"min_{axis}"] for axis in "xyz"] == pytest.approx(vertices.amin(0).tolist())


def test_bop_takes_gltf_as_metres_and_says_what_it_assumes_of_the_rest(tmp_path, settings, inputs, caplog):
    data = DataSettings(cad=str(inputs / "cad"), backgrounds=str(inputs / "backgrounds"))
    synthesise(settings(tmp_path, format="bop", data=data, count=1))
    box, cone = json.loads((tmp_path / "models/models_info.json").read_text()).values()
    assert [box[f"size_{axis}"] for axis in "xyz"] == pytest.approx([100, 200, 300])
    assert (cone["name"], cone["min_z"], cone["size_z"]) == ("cone", pytest.approx(0, abs=1e-3), pytest.approx(50))
    assert "unit of cone is taken to be millimetres" in caplog.text


def test_bop_meshes_keep_their_ids(tmp_path, settings, inputs):
    (tmp_path / "cad").mkdir()
    for number in (5, 11):
        trimesh.creation.box((10, 20, number)).export(tmp_path / f"cad/obj_{number:06d}.ply")
    data = DataSettings(cad=str(tmp_path / "cad"), backgrounds=str(inputs / "backgrounds"))
    out = synthesise(settings(tmp_path / "out", format="bop", data=data, count=1)).path
    infos = json.loads((out / "models/models_info.json").read_text())
    assert {number: round(info["size_z"]) for number, info in infos.items()} == {"5": 5, "11": 11}
