"""Resuming, sharding and other people's files."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image

from mvdet import DetectSettings, Finder, MvdetError, detect, evaluate
from mvdet.io.model_folder import load_model, save_model
from mvdet.io.photos import write_picture
from mvdet.io.records import Detection
from mvdet.io.video import VideoWriter, read_frames


@pytest.fixture
def settings(quick_model, plugin, tmp_path):
    for number in range(5):
        write_picture(tmp_path / f"photos/{number}.png", torch.rand(3, 48, 64))
    shutil.copytree(quick_model, tmp_path / "model")
    plugins = [str(shutil.copy(plugin, tmp_path))]
    paths = (str(tmp_path / name) for name in ("model", "photos", "out"))
    return DetectSettings(*paths, threshold=0, plugins=plugins, device="cpu")


@pytest.fixture
def searches(monkeypatch):
    """Has an item for each photo that is searched. The user interrupts the one numbered `searches.stop`."""

    class Searches(list):
        stop = None

    calls, original = Searches(), Finder.search

    def spy(*arguments):
        calls.append(1)
        if len(calls) == calls.stop:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(Finder, "search", spy)
    return calls


def contents(folder):
    """Byte for byte, but for a video and its size in the manifest: the encoder's bytes can vary from run to run."""

    def content(file):
        if file.suffix == ".mp4":
            return [frame.shape for frame in read_frames(file)]
        return [line for line in file.read_bytes().split(b"\n") if b'.mp4": ' not in line]

    return {str(file.relative_to(folder)): content(file) for file in folder.rglob("*") if file.is_file()}


def unbroken(settings, tmp_path):
    return contents(detect(replace(settings, out=str(tmp_path / "unbroken"))).path.parent)


def film(path, frames=5):
    with VideoWriter(path) as writer:
        for _ in range(frames):
            writer.write(torch.rand(3, 48, 64))
    return str(path)


@pytest.mark.parametrize("changed", [None, "photo", "tensors", "plugin", "threshold"])
def test_a_stopped_run_resumes_unless_something_changed(settings, tmp_path, searches, changed):
    searches.stop = 3
    with pytest.raises(KeyboardInterrupt):
        detect(settings)
    assert not (tmp_path / "out").exists()
    if changed == "photo":
        write_picture(tmp_path / "photos/0.png", torch.rand(3, 64, 64))
    elif changed == "tensors":
        saved = load_model(settings.model)
        max((values for values in saved.tensors.values() if values.is_floating_point()), key=torch.numel).add_(1e-3)
        save_model(settings.model, saved.method, saved.description, saved.tensors, saved.config)
    elif changed == "plugin":
        with open(settings.plugins[0], "a") as file:
            file.write("# edited\n")
    elif changed == "threshold":
        settings = replace(settings, threshold=1e-6)
    detect(settings)
    assert len(searches) == 3 + (5 if changed else 3)
    assert contents(tmp_path / "out") == unbroken(settings, tmp_path)


def test_a_run_resumes_after_a_full_disk(settings, tmp_path, monkeypatch, searches):
    save, room = Image.Image.save, iter(range(2))

    def until_full(image, path, **options):
        if next(room, None) is None:
            path.write_bytes(b"cut short")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(image, path, **options)

    with monkeypatch.context() as patch, pytest.raises(MvdetError, match=r"No space left.*run again to resume"):
        patch.setattr(Image.Image, "save", until_full)
        detect(settings)
    searches.clear()
    detect(settings)
    assert len(searches) == 3 and contents(tmp_path / "out") == unbroken(settings, tmp_path)


def test_a_run_killed_in_mid_write_is_finished_by_two_processes(settings, tmp_path):
    (tmp_path / "photos/3.png").write_bytes(b"unreadable")
    keys = ["detect", *(f"{key}={getattr(settings, key)}" for key in ("model", "input", "out", "threshold", "device"))]
    keys.append(f"plugins=[{settings.plugins[0]}]")
    dying = (
        "import os, pathlib, signal, sys; from mvdet.commands.main import main; move = pathlib.Path.replace\n"
        "pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), 9) if b.name == '4.png.jpg' else move(a, b)\n"
        "main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", dying, *keys]).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists() and any(tmp_path.glob(".out*/new/pictures/.*"))
    ranks = [{**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
    command = [sys.executable, "-m", "mvdet", *keys]
    shards = [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for env in ranks]
    messages = [shard.communicate()[1] for shard in shards]
    assert max(shard.returncode for shard in shards) == 3 and "Resuming" in messages[0], messages
    assert contents(tmp_path / "out") == unbroken(replace(settings, threshold=0.0), tmp_path)
    assert not any(tmp_path.glob(".out*"))


@pytest.mark.parametrize("kind", ["photos", "video"])
def test_shards_may_run_one_after_another(settings, tmp_path, searches, kind):
    settings = settings if kind == "photos" else replace(settings, input=film(tmp_path / "clip.mp4"))
    results = [detect(replace(settings, shard=shard, shards=3)) for shard in (2, 0, 1, 0)]
    assert [(result.published, result.photos) for result in results] == [(False, 1), (False, 2), (True, 5), (True, 5)]
    assert len(searches) == 5 and contents(tmp_path / "out") == unbroken(settings, tmp_path)


def test_a_video_that_breaks_off_keeps_its_good_frames(settings, tmp_path):
    data = bytearray(film(tmp_path / "clip.mp4", 30) and (tmp_path / "clip.mp4").read_bytes())
    start, end = data.index(b"mdat"), data.rindex(b"moov") - 4
    data[(start + end) // 2 : end] = b"\xff" * (end - (start + end) // 2)
    (tmp_path / "clip.mp4").write_bytes(data)
    result = detect(replace(settings, input=str(tmp_path / "clip.mp4")))
    frames = len(list(read_frames(tmp_path / "out/pictures/clip.mp4")))
    assert 0 < frames < 30 and f"from frame {frames} on" in result.skipped[0]


def test_a_set_cannot_write_outside_out(settings, tmp_path):
    longest = "n" * 251 + ".png"
    for name in ("outside.png", f"set/{longest}", "set/deep/a.png"):
        write_picture(tmp_path / name, torch.rand(3, 32, 32))
    names = ["../outside.png", str(tmp_path / "photos/0.png"), "deep/../../photos/1.png", "..\\photos\\2.png", longest]
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    (tmp_path / "set/a.json").write_text(json.dumps({"images": images, "categories": []}))
    before = contents(tmp_path)
    result = detect(replace(settings, input=str(tmp_path / "set")))
    assert {name: data for name, data in contents(tmp_path).items() if not name.startswith("out/")} == before
    assert len(list((tmp_path / "out/pictures").rglob("*.jpg"))) == 5 and not result.skipped


def test_detections_without_a_pose_are_drawn_written_and_scored(settings, tmp_path, monkeypatch):
    scene = tmp_path / "bop/test/000001"
    write_picture(scene / "rgb/000000.png", torch.rand(3, 48, 64))
    pose = {"obj_id": 1, "cam_R_m2c": [1, 0, 0, 0, 1, 0, 0, 0, 1], "cam_t_m2c": [0, 0, 9]}
    tables = {"camera": {"cam_K": [50, 0, 32, 0, 50, 24, 0, 0, 1]}, "gt": [pose], "gt_info": [{"bbox_obj": [5] * 4}]}
    for name, entry in tables.items():
        (scene / f"scene_{name}.json").write_text(json.dumps({"0": entry}))
    monkeypatch.setattr(Finder, "classes", ("obj_000001",))
    found = Detection("test/000001/rgb/000000.png", 1, "obj_000001", 1, 0.9, (5, 5, 5, 5))
    monkeypatch.setattr(Finder, "search", lambda *_: [[found]])
    result = detect(replace(settings, input=str(tmp_path / "bop")))
    assert json.loads(result.path.read_text())[0]["R"] is None
    assert len((tmp_path / "out/bop_results.csv").read_text().splitlines()) == 1
    metrics = evaluate(result.path, tmp_path / "bop", tmp_path / "report")
    assert (metrics["detection"]["mean"]["ap"], metrics["pose"]["mean"]["within_15_degrees"]) == (1, 0)
