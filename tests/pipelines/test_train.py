import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torchvision import models

from mvdet import DataSettings, Finder, MvdetError
from mvdet.commands.main import main
from mvdet.detectors.dense.fit import VoteFit
from mvdet.detectors.dense.harvest import Harvester
from mvdet.detectors.torchvision.detector import PlainSearch, TorchvisionDetector
from mvdet.io.model_folder import load_model
from mvdet.io.records import Annotation
from mvdet.io.sets import open_set
from mvdet.pipelines.synthesis.hiding import box_masks
from mvdet.pipelines.training import outlines
from mvdet.pipelines.training.choice import choose
from mvdet.pipelines.training.settings import InferSettings


def train(folder, *arguments):
    assert main(["train", *arguments, f"out={folder}"]) == 0
    return folder


def checksum(folder):
    return json.loads((folder / "model.json").read_text())["crc32"]


def logged(folder, key):
    rows = (row for file in sorted(folder.glob("logs/*/metrics.csv")) for row in csv.DictReader(file.open()))
    return [float(row[key]) for row in rows if row.get(key)]


@pytest.fixture(scope="module")
def dense_model(quick_dense, tmp_path_factory):
    return train(tmp_path_factory.mktemp("dense") / "model", *quick_dense, "data.shots=4")


@pytest.fixture
def boxes_only(labelled_photos, tmp_path):
    content = json.loads((labelled_photos / "annotations.json").read_text())
    kept = ("id", "image_id", "category_id", "bbox")
    content["annotations"] = [{key: row[key] for key in kept} for row in content["annotations"]]
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    return [f"data.photos={tmp_path / 'boxes.json'}", f"data.images={labelled_photos}"]


@pytest.fixture
def box_segmenter(monkeypatch):
    calls = []

    def segment(self, picture, boxes):
        calls.append(1)
        return list(box_masks(boxes, picture.shape[1:]))

    monkeypatch.setattr(outlines.Segmenter, "__call__", segment)
    return calls


def test_photos_alone_train_a_dense_model_with_validation(dense_model):
    (found,) = Finder.load(dense_model)(torch.rand(3, 96, 128), given=[Annotation("car", (20, 30, 80, 40))])
    assert load_model(dense_model).method == "dense"
    assert 0 <= found.azimuth < 360
    assert (found.R, found.t, found.box3d) == (None, None, None)
    assert logged(dense_model, "val/ap")
    assert list(dense_model.glob("logs/*/samples-*.jpg"))
    assert not (dense_model / "resume").exists()


def test_it_learns(quick_dense, tmp_path):
    budget = ["dense.close_scenes=200", "dense.steps=250", "dense.width=32", "dense.noise=0", "dense.blend=0"]
    losses = logged(train(tmp_path / "model", *quick_dense, *budget, "trainer.precision=32-true"), "loss")
    assert sum(losses[-5:]) / 5 < 0.85 * losses[0]


def test_boxes_alone_give_no_viewpoint(quick_dense, boxes_only, tmp_path):
    found = Finder.load(train(tmp_path / "model", *quick_dense, *boxes_only))(torch.rand(3, 96, 128), threshold=0)
    assert {(one.azimuth, one.elevation, one.roll) for one in found} == {(None, None, None)}


def test_a_damaged_photo_is_named_and_the_rest_train(quick_dense, labelled_photos, tmp_path, caplog):
    shutil.copytree(labelled_photos, tmp_path / "set")
    damaged = next((tmp_path / "set/images").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:900])
    assert main(["train", *quick_dense, f"data.photos={tmp_path / 'set'}", f"out={tmp_path / 'model'}"]) == 3
    assert damaged.name in caplog.text
    assert Finder.load(tmp_path / "model").classes == ("car", "chair")


def test_a_model_that_describes_a_huge_network_is_refused(dense_model, tmp_path):
    shutil.copytree(dense_model, tmp_path / "model")
    header = json.loads((tmp_path / "model/model.json").read_text())
    header["description"]["learned"]["dilations"] = [1] * 10**5
    (tmp_path / "model/model.json").write_text(json.dumps(header))
    with pytest.raises(MvdetError, match="far more weights"):
        Finder.load(tmp_path / "model")


def test_shots_are_drawn_by_the_seed_and_kept_out_of_validation(labelled_photos):
    data = DataSettings(photos=str(labelled_photos), shots=3)
    first, again, other = (choose(data, 5, seed) for seed in (0, 0, 1))
    ids = [[photo.id for photo in choice.photos] for choice in (first, again, other)]
    assert ids[0] == ids[1] != ids[2]
    assert (len(first.photos), len(first.validation)) == (6, 5)
    assert not set(ids[0]) & {photo.id for photo in first.validation}


def test_only_the_named_azimuths_are_examples(labelled_photos):
    choice = choose(DataSettings(photos=str(labelled_photos), azimuths=[0, 90, 180, 270]), 0, 0)
    labels = [label for photo in choice.photos for label in photo.annotations]
    assert {label.difficult for label in labels} == {False, True}
    assert all(abs((label.azimuth + 45) % 90 - 45) <= 20 for label in labels if not label.difficult)


def test_a_class_without_meshes_follows_those_with(labelled_photos, cad_folder):
    data = DataSettings(cad=str(cad_folder / "car.ply"), photos=str(labelled_photos))
    assert choose(data, 0, 0).classes == ("car",)
    assert choose(replace(data, classes=["chair", "Car"]), 0, 0).classes[1:] == ("chair",)
    with pytest.raises(MvdetError, match="has no lorry"):
        choose(replace(data, name="lorry"), 0, 0)


def test_inferred_labels_are_saved_marked_and_readable(
    quick_training, boxes_only, box_segmenter, labelled_photos, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("mvdet.pipelines.training.viewpoints.LEAST_SCORE", 0)
    monkeypatch.setattr(
        "mvdet.feature_maps.detector.pose_to_view", lambda r, _: r[:, 0] * 0 + r.new_tensor([45, 10, 0])
    )
    fit = ["potemkin_fit.steps=0", "potemkin_fit.cache=null", "potemkin_fit.views=[[0,10],[45,10],[90,10],[135,10]]"]
    keys = ["data.classes=[car]", "data.shots=8", "virtual=true", "infer.cache=null", "mix.views_per_object=1"]
    with caplog.at_level("INFO"):
        model = train(tmp_path / "model", *quick_training, *boxes_only, *fit, *keys)
    rows = json.loads((model / "inferred.json").read_text())["annotations"]
    assert {tuple(row["inferred"]) for row in rows} == {("segmentation", "azimuth", "elevation", "roll")}
    labels = [
        a for photo in open_set(model / "inferred.json", images=labelled_photos).photos for a in photo.annotations
    ]
    assert len(labels) >= 8
    assert all(label.mask().any() and label.azimuth is not None for label in labels)
    assert "Virtual views" in caplog.text
    assert load_model(model).method == "feature_maps"


def test_outlines_are_cached_until_a_box_changes(labelled_photos, box_segmenter, tmp_path):
    photo = open_set(labelled_photos).photos[0]
    for box, calls in (((10, 10, 50, 40), 1), ((10, 10, 50, 40), 1), ((10, 10, 50, 41), 2)):
        bare = replace(photo, annotations=(Annotation("car", box),))
        (done,) = outlines.with_outlines([bare], InferSettings(cache=str(tmp_path)), torch.device("cpu"))
        assert (done.annotations[0].mask().sum(), len(box_segmenter)) == (box[2] * box[3], calls)


@pytest.mark.parametrize("stage", ["harvest", "fit"])
def test_a_killed_run_resumes_to_the_same_model(quick_dense, dense_model, tmp_path, monkeypatch, stage):
    owner, name, fatal = (Harvester, "describe", 3) if stage == "harvest" else (VoteFit, "training_step", 8)
    original, calls = getattr(owner, name), []

    def dying(self, batch, index):
        calls.append(1)
        if len(calls) == fatal:
            raise MemoryError
        return original(self, batch, index)

    monkeypatch.setattr(owner, name, dying)
    assert main(["train", *quick_dense, "data.shots=4", f"out={tmp_path / 'model'}"]) == 1
    assert not (tmp_path / "model").exists()
    assert checksum(train(tmp_path / "model", *quick_dense, "data.shots=4")) == checksum(dense_model)
    assert len(calls) - fatal == (2 if stage == "harvest" else 6)


@pytest.mark.parametrize("launcher", ["own", "torchrun", "srun"])
def test_two_processes_draw_apart_and_write_one_folder(quick_dense, plugin, tmp_path, launcher):
    spy = tmp_path / "spy.py"
    spy.write_text(
        f"""
from mvdet.detectors.dense.fit import VoteFit
step = VoteFit.training_step
def spying(self, batch, index):
    weights = sum(p.sum().item() for p in self.parameters())
    scenes = self.harvests[batch.cache_index].select(batch.scene_indices)[0]
    print(scenes.long().abs().sum().item(), weights, file=open(f"{tmp_path}/rank{{self.global_rank}}", "a"))
    return step(self, batch, index)
VoteFit.training_step = spying
"""
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    start = ["-m", "torch.distributed.run", *group] if launcher == "torchrun" else []
    keys = [*quick_dense, "data.shots=4", f"plugins=[{plugin},{spy}]", f"out={tmp_path / 'out/model'}"]
    keys += ["trainer.devices=2"] * (launcher == "own")
    task_count = 2 if launcher == "srun" else 1  # The other launchers run inside a one-task SLURM job.
    job = {"SLURM_NTASKS": task_count, "SLURM_STEP_NUM_TASKS": task_count, "SLURM_JOB_ID": 7, "MASTER_PORT": port}
    job |= {"SLURM_NODELIST": "127.0.0.1", "SLURM_STEP_NODELIST": "127.0.0.1"}
    tasks = []
    for task in range(task_count):
        variables = job | {"SLURM_PROCID": task, "SLURM_LOCALID": task}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        tasks.append(subprocess.Popen([sys.executable, *start, "-m", "mvdet", "train", *keys], env=environment))
    try:
        assert [task.wait(timeout=300) for task in tasks] == [0] * task_count
    finally:
        for task in tasks:
            task.kill()
    first, second = (map(str.split, (tmp_path / f"rank{n}").read_text().splitlines()) for n in (0, 1))
    steps = list(zip(first, second, strict=True))
    assert len(steps) == 12
    assert all(ours[0] != theirs[0] and ours[1] == theirs[1] for ours, theirs in steps)
    assert [entry.name for entry in (tmp_path / "out").iterdir()] == ["model"]
    assert logged(tmp_path / "out/model", "val/ap")


def test_fine_tuning_changes_the_backbone_and_logs_to_tensorboard(quick_dense, tmp_path):
    from mvdet.features.dino import Dino

    keys = ["features.name=dino", "dense.finetune=true", "dense.steps=3", "dense.close_scenes=4", "data.shots=2"]
    model = train(tmp_path / "model", *quick_dense, *keys, "trainer.logger=tensorboard", "dense.backbone_rate=0.01")
    stock = Dino()
    stock.fetch_weights()
    name = "backbone.blocks.0.mlp.fc1.weight"
    assert (load_model(model).tensors[f"extractor.{name}"] - stock.state_dict()[name]).abs().mean() > 2e-4
    assert list(model.glob("logs/*/events.out.tfevents.*"))


@pytest.mark.parametrize("name", ["fasterrcnn_mobilenet_v3_large_320_fpn", "ssdlite320_mobilenet_v3_large"])
def test_a_torchvision_detector_trains_on_the_same_data(name, quick_training, labelled_photos, tmp_path):
    keys = [f"name={name}", "pretrained=false", "steps=2", "batch=2", "scene.width=128", "scene.height=96"]
    keys = [f"data.photos={labelled_photos}", "method=torchvision", *(f"torchvision.{key}" for key in keys)]
    model = train(tmp_path / "model", *quick_training, *keys, "trainer.max_epochs=1", "trainer.log_every_n_steps=1")
    found = Finder.load(model)(torch.rand(3, 96, 128), threshold=0)
    assert len(logged(model, "loss")) == 2
    assert {(one.category in ("car", "chair"), one.azimuth) for one in found} == {(True, None)}


def test_pretrained_weights_fill_all_but_the_class_layers(monkeypatch):
    name = "ssdlite320_mobilenet_v3_large"
    coco = models.get_model(name, weights_backbone=None).state_dict()
    monkeypatch.setattr(models.get_model_weights(name), "get_state_dict", lambda *_, **__: coco)
    detector = TorchvisionDetector(["thing"], name, (96, 128), PlainSearch())
    detector.fetch_weights()
    fresh = [key for key, value in detector.model.state_dict().items() if not value.equal(coco[key])]
    assert fresh
    assert all("classification_head" in key for key in fresh)
