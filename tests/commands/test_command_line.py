import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from mvdet.commands.main import main
from mvdet.commands.table import COMMANDS
from mvdet.io.photos import write_picture

ROOT = Path(__file__).parents[2]


def composed(capsys, *arguments):
    assert main([*arguments, "--cfg", "job"]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_help_needs_no_torch():
    code = "import sys; from mvdet.commands.main import main; main(['--help']); main(['train', '-h']); "
    result = subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], capture_output=True)
    assert result.returncode == 0
    assert b"data.cad" in result.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_only_keys_that_exist(name, capsys):
    config = composed(capsys, name)
    overlays = {"experiment", "preset"}  # they set other keys
    for key in {key for keys in COMMANDS[name].keys for key in keys.split(", ")} - overlays:
        node = config
        for part in key.removesuffix(".*").split("."):
            assert part in node, key
            node = node[part]


@pytest.mark.parametrize(
    "text", ["my photos/a, b [1].jpg", "x=y/(z)", "фото/写真", "it's", "C:\\Users\\me\\", "007", "*.png"]
)
def test_paths_need_no_quoting(text, capsys):
    assert composed(capsys, "detect", f"input={text}")["input"] == text


def test_the_paper_recipe_is_table_1(capsys):
    config = composed(capsys, "train", "experiment=liebelt2008")
    book = config["feature_maps"]["codebook"]
    assert config["features"]["name"] == "surf"
    assert (book["azimuth_step"], book["elevations"], book["distances"]) == (10, [0, 20, 40], [4.5, 6, 7.5])
    assert (book["words"], book["neighbours"], book["views_per_class"]) == (2000, 5, None)


def test_groups_and_open_keys(capsys):
    config = composed(capsys, "train", "views=hemisphere", "views.roll=[-5,5]", "trainer.max_steps=3", "features=sift")
    assert (config["views"]["elevation"], config["views"]["roll"]) == ([0, 90], [-5, 5])
    assert (config["trainer"], config["features"]["name"]) == ({"max_steps": 3}, "sift")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("trian", "trian"),
        ("train data.cda=x out=m", "data.cad"),
        ("train data.cad=x", "out="),
        ("train out=m", "data.cad"),
        ("train data.cad=nowhere out=m", "nowhere"),
        ("train data.cad=empty out=m", "empty"),
        ("train data.cad=broken.glb out=m", "broken.glb"),
        ("train data.cad=CAD data.backgrounds=empty out=m", "empty"),
        ("train data.cad=CAD data.classes=[bus] out=m", "bus"),
        ("train data.cad=CAD data.up=w out=m", "data.up"),
        ("train data.cad=CAD data.up=y data.front=-y out=m", "data.front"),
        ("train data.cad=CAD features=orb out=m", "surf"),
        ("train data.cad=CAD features.name=orb out=m", "plugins"),
        ("train data.cad=CAD method=magic out=m", "feature_maps"),
        ("train data.cad=CAD seed=one out=m", "seed"),
        ("train data.cad=CAD views.roll=[9,1] out=m", "views.roll"),
        ("train data.cad=CAD device=cuda:99 out=m", "device=cpu"),
        ("train data.cad=CAD data.classes=[a out=m", "data.classes"),
        ("train oops", "oops"),
        ("detect model=nowhere input=a.png out=r", "nowhere"),
        ("detect model=MODEL input=empty out=r", "empty"),
        ("detect model=MODEL input=broken.jpg out=r", "broken.jpg"),
        ("detect model=MODEL input=a.png threshold=50 out=r", "threshold"),
        ("detect model=MODEL input=a.png camera=broken.jpg out=r", "broken.jpg"),
        ("detect model=MODEL input=a.png search.zom=3 out=r", "zoom"),
        ("detect model=MODEL input=a.png search.zoom=big out=r", "zoom"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    arguments, named, cad_folder, quick_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for name in ("broken.glb", "broken.jpg"):
        (tmp_path / name).write_bytes(b"not what its name says")
    write_picture("a.png", torch.rand(3, 40, 40))
    before = set(tmp_path.iterdir())
    capsys.readouterr()
    assert main(arguments.replace("CAD", str(cad_folder)).replace("MODEL", str(quick_model)).split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
    assert set(tmp_path.iterdir()) == before


def test_a_backbone_that_cannot_be_downloaded(cad_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    command = [sys.executable, ROOT / "train.py", f"data.cad={cad_folder}", f"out={tmp_path / 'model'}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "dinov2" in result.stderr.splitlines()[-1]
    assert "huggingface.co" in result.stderr.splitlines()[-1]


def test_multirun_sweeps_seeds_and_a_seed_fixes_the_model(quick_training, quick_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--multirun", *quick_training, "seed=0,1", "out=runs/${seed}"]) == 0
    first, second = (json.loads((tmp_path / "runs" / seed / "model.json").read_text())["crc32"] for seed in "01")
    assert first == json.loads((quick_model / "model.json").read_text())["crc32"] != second
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@pytest.mark.parametrize(
    ("fault", "status", "named"),
    [(lambda _: torch.empty(2**60, dtype=torch.uint8), 1, "out of memory"), (lambda _: 1 / 0, 70, "ZeroDivisionError")],
)
def test_any_other_fault_gets_one_line_and_a_traceback_on_request(fault, status, named, monkeypatch, capsys):
    monkeypatch.setattr("mvdet.commands.actions.synth", fault)
    assert main(["synth", "out=nowhere"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        main(["synth", "out=nowhere", "--traceback"])
