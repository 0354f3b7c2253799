import errno
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from mvdet.commands.main import main
from mvdet.errors import MvdetError
from mvdet.io.shared_folder import SharedFolder
from mvdet.io.writers.coco import CocoWriter
from mvdet.pipelines.shards import Shard
from mvdet.pipelines.synthesis.run import synthesise
from mvdet.render import renderer
from mvdet.render.catalogue import Catalogue
from mvdet.render.rasterization.tensor_rasterizer import rasterize_with_tensors


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, settings, catalogue, contents):
    return contents(synthesise(settings(tmp_path_factory.mktemp("unbroken")), catalogue).path)


@pytest.fixture
def written(monkeypatch):
    """The names of the pictures that are written. The disk is full for those in `written.refused`."""

    class Names(list):
        refused = ()

    names, write = Names(), CocoWriter.write

    def spy(self, name, sample):
        if name in names.refused:
            self.path(self.picture_name(name)).write_bytes(b"cut short")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        names.append(name)
        return write(self, name, sample)

    monkeypatch.setattr(CocoWriter, "write", spy)
    return names


def break_off(settings, catalogue, written):
    written.refused = ("000005",)
    with pytest.raises(MvdetError, match=r"No space left.*run again to resume"):
        synthesise(settings, catalogue)
    written.refused = ()
    written.clear()


def test_a_run_resumes_after_a_full_disk(tmp_path, settings, catalogue, contents, unbroken, written):
    break_off(settings(tmp_path / "out"), catalogue, written)
    assert not (tmp_path / "out").exists()
    synthesise(settings(tmp_path / "out"), catalogue)
    assert "000000" not in written and "000005" in written
    assert contents(tmp_path / "out") == unbroken
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("change", ["seed", "mesh"])
def test_other_settings_or_meshes_start_afresh(tmp_path, settings, catalogue, contents, unbroken, written, change):
    if change == "seed":
        break_off(settings(tmp_path / "out", seed=1), catalogue, written)
    else:
        meshes = (replace(catalogue.meshes[0], vertices=catalogue.meshes[0].vertices * 0.9), *catalogue.meshes[1:])
        break_off(settings(tmp_path / "out"), Catalogue(catalogue.names, meshes, catalogue.shapes), written)
    synthesise(settings(tmp_path / "out"), catalogue)
    assert len(written) == 10
    assert contents(tmp_path / "out") == unbroken


def test_shards_may_run_one_after_another(tmp_path, settings, catalogue, contents, unbroken):
    runs = [settings(tmp_path / "out", shard=shard, shards=4) for shard in (2, 3, 0, 1, 0)]
    results = [synthesise(run, catalogue) for run in runs]
    assert [(r.published, r.pictures) for r in results] == [(False, 2), (False, 0), (False, 4), (True, 10), (True, 10)]
    assert contents(tmp_path / "out") == unbroken
    assert os.listdir(tmp_path) == ["out"]


def test_the_number_of_threads_changes_nothing(tmp_path, settings, catalogue, contents, unbroken):
    before = torch.get_num_threads()
    torch.set_num_threads(before + 2)
    try:
        synthesise(settings(tmp_path), catalogue)
        assert torch.get_num_threads() == before + 2
    finally:
        torch.set_num_threads(before)
    assert contents(tmp_path) == unbroken


def test_a_larger_count_begins_with_the_same_scenes(tmp_path, settings, catalogue, contents, unbroken):
    pictures = contents(synthesise(settings(tmp_path, count=6), catalogue).path / "images")
    assert len(set(pictures.values())) == 6
    assert all(unbroken[f"images/{name}"] == picture for name, picture in pictures.items())


def test_a_killed_run_is_finished_by_two_processes(tmp_path, inputs, contents):
    keys = [f"data.cad={inputs / 'cad'}", f"data.backgrounds={inputs / 'backgrounds'}", "count=120", "device=cpu"]
    keys = ["synth", *keys, "scene.width=64", "scene.height=48", "format=voc"]
    assert main([*keys, f"out={tmp_path / 'unbroken'}"]) == 0
    command = [sys.executable, "-m", "mvdet", *keys, f"out={tmp_path / 'out'}"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(tmp_path.glob(".out*/new/.ledger/2.json")):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "out").exists()
    ranks = [{**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
    shards = [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for env in ranks]
    messages = [shard.communicate()[1] for shard in shards]
    assert [shard.returncode for shard in shards] == [0, 0], messages
    assert "Resuming" in messages[0]
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert sorted(os.listdir(tmp_path)) == ["out", "unbroken"]


def test_results_are_replaced_only_on_request(tmp_path, settings, catalogue):
    out = synthesise(settings(tmp_path / "out", count=3), catalogue).path
    (out / "images/mine.txt").write_text("kept")
    with pytest.raises(MvdetError, match="overwrite=true"):
        synthesise(settings(out, count=1), catalogue)
    assert os.listdir(tmp_path) == ["out"]
    synthesise(settings(out, count=1, overwrite=True), catalogue)
    assert sorted(os.listdir(out / "images")) == ["000000.jpg", "mine.txt"]


@pytest.mark.parametrize(("key", "shard", "shards"), [("a", 0, 2), ("b", 1, 2), ("a", 1, 3)])
def test_only_the_other_shards_of_a_run_may_join_it(tmp_path, key, shard, shards):
    first = SharedFolder(tmp_path / "out", False, "a", [], 0, 2)
    picture = first.join("notes") / "picture"
    picture.touch()
    with pytest.raises(MvdetError, match="another run is writing here"):
        SharedFolder(tmp_path / "out", False, key, [], shard, shards).join("notes")
    second = SharedFolder(tmp_path / "out", False, "a", [], 1, 2)
    assert second.join("notes") == picture.parent and picture.exists()
    assert [first.leave(), second.leave()] == [False, True]


def test_an_unreadable_background_is_skipped_and_the_status_says_so(tmp_path, inputs):
    shutil.copytree(inputs / "backgrounds", tmp_path / "walls")
    (tmp_path / "walls/bad.jpg").write_bytes(b"\xff\xd8 cut short")
    keys = [f"data.cad={inputs / 'cad'}", f"data.backgrounds={tmp_path / 'walls'}", "scene.width=64", "scene.height=48"]
    assert main(["synth", *keys, "count=2", f"out={tmp_path / 'out'}"]) == 3
    summary = json.loads((tmp_path / "out/run.json").read_text())
    assert summary["pictures"] == 2 and "bad.jpg" in summary["skipped"][0]


@pytest.mark.parametrize("format", ["coco", "bop"])
def test_the_renderer_key_reaches_every_rendering(tmp_path, settings, catalogue, monkeypatch, format):
    monkeypatch.setattr(renderer, "rasterize_with_pytorch3d", rasterize_with_tensors)
    monkeypatch.delattr(renderer, "render_fused")
    assert synthesise(settings(tmp_path, count=1, batch=1, format=format, renderer="pytorch3d"), catalogue).objects


def test_shards_come_from_the_keys_or_the_launcher(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "2")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert Shard.find(None, None) == Shard(0, 1)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_LOCALID", "1")
    assert Shard.find(None, None) == Shard(2, 4, 1)
    assert Shard.find(1, 2) == Shard(1, 2)
    assert Shard.find(None, 1) == Shard(0, 1)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("count=5", "data.cad"),
        ("format=csv", "coco, yolo"),
        ("count=0", "count=0 is out of range"),
        ("scene.width=100000", "scene.width"),
        ("scene.focal=[0,1]", "scene.focal"),
        ("unit=feet", "mm, cm"),
        ("data.shots=5", "use count"),
        ("data.validation=val", "data.validation"),
        ("shard=1", "give both"),
        ("shard=2 shards=2", "count from 0"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, keys, cause):
    assert main(["synth", *keys.split(), f"out={tmp_path / 'out'}"]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("mvdet: ") and cause in line
    assert not os.listdir(tmp_path)
