"""No command replaces an output directory that holds one of its inputs, however that input is named."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import trimesh

from mvdet.commands.main import main
from mvdet.io.outputs import output_folder
from mvdet.io.photos import write_picture
from mvdet.io.sets import open_set
from mvdet.pipelines.inputs import iterate_dataset_files


def write_coco(path, *file_names):
    images = [{"id": index, "file_name": name, "width": 32, "height": 32} for index, name in enumerate(file_names)]
    annotations = [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [4, 4, 20, 20]}]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]}))


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """`set/` is a published output. The other directories refer to its files."""
    monkeypatch.chdir(tmp_path)
    with output_folder("set") as staging:
        write_picture(staging / "images/a.jpg", torch.rand(3, 32, 32))
        write_coco(staging / "annotations.json", "images/a.jpg")
        (staging / "camera.json").write_text(json.dumps({"fx": 30, "fy": 30, "cx": 16, "cy": 16}))
        trimesh.creation.box().export(staging / "box.ply")
    write_picture("images/a.jpg", torch.rand(3, 32, 32))
    shutil.copy("set/box.ply", "box.ply")
    write_coco(Path("relative/labels.json"), "../set/images/a.jpg")
    write_coco(Path("absolute/labels.json"), str(tmp_path / "set/images/a.jpg"))
    write_coco(Path("bare/labels.json"), "a.jpg")
    write_coco(Path("splits/train.json"), "../images/a.jpg")
    write_coco(Path("splits/val.json"), "../set/images/a.jpg")
    links = {"links/a.jpg": "set/images/a.jpg", "links/box.ply": "set/box.ply", "alias": "set"}
    links["linked_labels/labels.json"] = "set/annotations.json"
    for link, destination in links.items():
        Path(link).parent.mkdir(exist_ok=True)
        Path(link).symlink_to(tmp_path / destination)
    Path("none.json").write_text("[]")
    return tmp_path


@pytest.fixture
def detect_keys(quick_model, plugin):
    return [f"model={quick_model}", f"plugins=[{plugin}]"]


@pytest.mark.parametrize(
    "command",
    [
        "detect input=set/images/*.jpg",
        "detect input=links",
        "detect input=alias/images/a.jpg",
        "detect input=relative",
        "detect input=bare images=set/images",
        "detect input=images camera=set/camera.json",
        "train data.cad=links",
        "train data.cad=box.ply data.backgrounds=set/**/*.jpg",
        "train data.cad=box.ply data.unlabelled=links",
        "train data.photos=absolute/labels.json",
        "train data.photos=set/annotations.json data.images=images",
        "train data.photos=splits data.split=train data.validation=val",
        "train data.cad=box.ply feature_maps.statistics=alias",
        "synth data.cad=links count=1",
        "synth data.cad=box.ply data.backgrounds=set/images/*.jpg count=1",
        "eval detections=none.json truth=relative",
        "eval detections=none.json truth=linked_labels images=images",
        "backgrounds input=set/images",
        "backgrounds input=*/*/a.jpg",
    ],
)
def test_command_refuses_to_delete_its_input(command, workspace, request, capsys):
    extra_keys = request.getfixturevalue("detect_keys") if command.startswith("detect") else []
    before = read_tree(workspace)
    assert main([*command.split(), *extra_keys, "out=set", "overwrite=true"]) == 1
    assert "would remove the input" in capsys.readouterr().err
    assert read_tree(workspace) == before


@pytest.mark.parametrize("source", ["images", "images/**/*.jpg"])
def test_output_inside_the_input_directory_can_be_replaced(source, workspace, detect_keys):
    for _ in range(2):
        assert main(["detect", *detect_keys, f"input={source}", "out=images/result", "overwrite=true"]) == 0
    assert json.loads(Path("images/result/run.json").read_text())["photos"] == 1


def test_dataset_files_include_masks(tmp_path):
    scene = tmp_path / "test/000001"
    for name in ("rgb/000000.png", "mask_visib/000000_000000.png"):
        write_picture(scene / name, torch.ones(8, 8))
    pose = {"obj_id": 1, "cam_R_m2c": [1, 0, 0, 0, 1, 0, 0, 0, 1], "cam_t_m2c": [0, 0, 9]}
    tables = {"camera": {"cam_K": [9, 0, 4, 0, 9, 4, 0, 0, 1]}, "gt": [pose], "gt_info": [{"bbox_obj": [2] * 4}]}
    for name, entry in tables.items():
        (scene / f"scene_{name}.json").write_text(json.dumps({"0": entry}))
    assert scene / "mask_visib/000000_000000.png" in set(iterate_dataset_files(open_set(tmp_path)))
