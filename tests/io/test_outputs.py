import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from mvdet.errors import MvdetError
from mvdet.io.cameras import read_camera
from mvdet.io.detections import read_detections, write_bop_results, write_detections
from mvdet.io.model_folder import load_model, restoring, save_model
from mvdet.io.outputs import MANIFEST, output_folder
from mvdet.io.records import Camera, Detection

POSED = Detection(
    "test/000002/rgb/000017.png", 9, "obj_000005", 1, 0.5, (1, 2, 3, 4), 10, 20, 30,
    R=(1, 0, 0, 0, 1, 0, 0, 0, 1), t=(1.5, 2, 3), box3d=((1, 2),) * 8, camera="set", frame=0,
)  # fmt: skip
PLAIN = Detection("é, b.jpg", 1, "=<b>", 2, 0.25, (0, 0, 1, 1))


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run(out, files, **options):
    with output_folder(out, **options) as folder:
        fill(folder, files)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != MANIFEST)
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_output_appears_only_on_success(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt), output_folder(out) as folder:
        fill(folder, {"a": "1"})
        assert not out.exists()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    run(out, {"a": "1"})
    assert contents(tmp_path) == {"out/a": "1"}


def test_replacing_needs_overwrite_and_a_failure_keeps_the_old(tmp_path):
    run(out := tmp_path / "out", {"a": "1", "pictures/b": "2"})
    with pytest.raises(MvdetError, match="overwrite=true"), output_folder(out):
        pytest.fail("the work must not start")
    with pytest.raises(ZeroDivisionError), output_folder(out, overwrite=True):
        raise ZeroDivisionError
    assert contents(out) == {"a": "1", "pictures/b": "2"}
    run(out, {"c": "3"}, overwrite=True)
    assert contents(tmp_path) == {"out/c": "3"}


def test_overwrite_removes_nothing_of_the_users(tmp_path):
    run(out := tmp_path / "out", {"a": "1", "edited": "2", "pictures/b": "3", "stale/c": "4"})
    fill(out, {"notes": "mine", "pictures/mine": "mine", "edited": "2 and mine", "clash.txt": "mine"})
    run(out, {"a": "new", "edited": "new", "clash.txt": "new"}, overwrite=True)
    assert contents(out) == {
        **dict.fromkeys(["a", "edited", "clash.txt"], "new"),
        **dict.fromkeys(["notes", "pictures/mine", "clash.kept1.txt"], "mine"),
        "edited.kept1": "2 and mine",
    }
    assert not (out / "stale").exists()


@pytest.mark.parametrize("new_files", [{"labels/a.txt": "new"}, {"other": "new"}])
def test_overwrite_keeps_an_edit_of_the_same_size_and_modification_time(tmp_path, new_files):
    run(out := tmp_path / "out", {"labels/a.txt": "0 0.5", "labels/b.txt": "0 0.5"})
    status = (out / "labels/a.txt").stat()
    fill(out, {"labels/a.txt": "1 0.5"})
    os.utime(out / "labels/a.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.utime(out / "labels/b.txt")  # as copying the directory does
    run(out, new_files, overwrite=True)
    kept_name = "labels/a.kept1.txt" if "labels/a.txt" in new_files else "labels/a.txt"
    assert contents(out) == new_files | {kept_name: "1 0.5"}


def test_size_only_manifest_keeps_files_modified_after_it(tmp_path):
    fill(tmp_path / "out", {"stale": "1", "edited": "2", MANIFEST: json.dumps({"stale": 1, "edited": 1})})
    for seconds, name in enumerate(["stale", MANIFEST, "edited"]):
        os.utime(tmp_path / "out" / name, (seconds, seconds))
    run(tmp_path / "out", {"edited": "new"}, overwrite=True)
    assert contents(tmp_path / "out") == {"edited": "new", "edited.kept1": "2"}


def test_hard_linked_and_edited_inputs_survive_an_overwrite(tmp_path):
    run(out := tmp_path / "out", {"linked": "1", "edited": "2"})
    (tmp_path / "link").hardlink_to(out / "linked")
    fill(out, {"edited": "3"})
    run(out, {"edited": "new"}, overwrite=True, inputs=[tmp_path / "link", out / "edited", tmp_path])
    assert contents(tmp_path) == {"link": "1", "out/edited.kept1": "3", "out/edited": "new"}


def test_overwrite_keeps_even_an_empty_folder_of_the_users(tmp_path):
    run(out := tmp_path / "out", {"a": "1"})
    (out / "mine").mkdir()
    run(out, {"b": "2"}, overwrite=True)
    assert (out / "mine").is_dir() and contents(out) == {"b": "2"}


def test_the_current_folder_with_unrelated_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, {"thesis": "mine"})
    with pytest.raises(MvdetError, match="thesis: is in the way"):
        run(".", {"thesis": "new"})
    run(".", {"a": "1"})
    run(".", {"b": "2"}, overwrite=True)
    assert contents(tmp_path) == {"thesis": "mine", "b": "2"}


def test_nothing_outside_out_is_touched(tmp_path):
    fill(tmp_path, {"elsewhere/a": "mine", f"out/{MANIFEST}": json.dumps({"../elsewhere/a": 4, "pictures/a": 4})})
    (tmp_path / "out" / "pictures").symlink_to(tmp_path / "elsewhere")
    run(tmp_path / "out", {"pictures/a": "new"}, overwrite=True)
    assert contents(tmp_path / "elsewhere") == {"a": "mine"} and (tmp_path / "out/pictures/a").read_text() == "new"


def test_an_unusable_out_is_refused_up_front(tmp_path):
    fill(tmp_path, {"file": ""})
    run(tmp_path / "model", {"weights": "1"})
    for out, cause in [("file", "is a file"), ("file/sub", "cannot be written"), ("model", "remove the input")]:
        with pytest.raises(MvdetError, match=cause), output_folder(tmp_path / out, True, inputs=[tmp_path / "model"]):
            pytest.fail("the work must not start")


def test_two_runs_cannot_share_an_out(tmp_path):
    with output_folder(tmp_path / "out") as folder:
        fill(folder, {"a": "1"})
        with pytest.raises(MvdetError, match="another run"):
            run(tmp_path / "out", {})
    assert contents(tmp_path) == {"out/a": "1"}


@pytest.mark.parametrize(("key", "found"), [("same", {"half": "1"}), ("other", {}), (None, {})])
def test_a_killed_run_resumes_only_under_its_own_key(tmp_path, key, found):
    script = (
        "import os, sys; from mvdet.io.outputs import output_folder\n"
        "with output_folder(sys.argv[1], resume_key='same') as folder: (folder / 'half').write_text('1'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"]).returncode == 9
    assert not (tmp_path / "out").exists()
    with output_folder(tmp_path / "out", resume_key=key) as folder:
        assert contents(folder) == found
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_model_reads_back_and_its_config_stays_data(tmp_path):
    weights = torch.rand(2, 3)
    tensors = {"a": weights, "view": weights.T, "empty": torch.zeros(0, 3), "half": weights.bfloat16()}
    config = {"features": {"_target_": "sys.exit"}}
    save_model(tmp_path, "dense", {"classes": ["é"]}, tensors, config)
    model = load_model(tmp_path)
    assert (model.method, model.description, model.config) == ("dense", {"classes": ["é"]}, config)
    torch.testing.assert_close(model.tensors, tensors)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.json", None, "holds no model.json"),
        ("model.json", lambda data: data[:20], "not readable as JSON"),
        ("model.json", lambda data: b"[]", "damaged"),
        ("model.json", lambda data: data.replace(b'version": ', b'version": 9'), "upgrade mvdet"),
        ("model.safetensors", None, "damaged"),
        ("model.safetensors", lambda data: data[:-1] + b"x", "checksum"),
    ],
)
def test_a_bad_model_names_its_fault(tmp_path, name, damage, cause):
    save_model(tmp_path, "dense", {}, {"a": torch.ones(4)}, {})
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if damage:
        (tmp_path / name).write_bytes(damage(data))
    with pytest.raises(MvdetError, match=cause):
        load_model(tmp_path)


@pytest.mark.parametrize("detections", [[], [POSED, PLAIN]])
def test_detections_read_back(tmp_path, detections):
    write_detections(tmp_path / "a.json", iter(detections))
    assert read_detections(tmp_path / "a.json") == detections


def test_a_failed_write_keeps_the_old_detections(tmp_path):
    write_detections(path := tmp_path / "a.json", [PLAIN])
    with pytest.raises(ValueError, match="JSON"):
        write_detections(path, [POSED, replace(PLAIN, score=float("nan"))])
    assert read_detections(path) == [PLAIN] and list(tmp_path.iterdir()) == [path]


def test_bop_results(tmp_path):
    write_bop_results(tmp_path / "a.csv", [PLAIN, POSED, replace(POSED, file_name="x.jpg", category="=cup")])
    assert (tmp_path / "a.csv").read_text().splitlines() == [
        "scene_id,im_id,obj_id,score,R,t,time",
        "2,17,5,0.5,1 0 0 0 1 0 0 0 1,1.5 2 3,-1",
        "0,9,1,0.5,1 0 0 0 1 0 0 0 1,1.5 2 3,-1",
    ]


@pytest.mark.parametrize(
    "entry",
    [
        {"fx": 500, "fy": 510, "cx": 320, "cy": 240, "k1": -0.1, "p2": 0.01},
        {"cam_K": [500, 0, 320, 0, 510, 240, 0, 0, 1], "distortion": [-0.1, 0, 0, 0.01, 0]},
        {"camera_matrix": {"data": [[500, 0, 320], [0, 510, 240], [0, 0, 1]]}, "dist_coeffs": [[-0.1, 0, 0, 0.01, 0]]},
    ],
)
def test_camera_files(tmp_path, entry):
    fill(tmp_path, {"camera.json": json.dumps({**entry, "width": 640, "height": 480})})
    assert read_camera(tmp_path / "camera.json") == Camera(500, 510, 320.5, 240.5, (-0.1, 0, 0, 0.01, 0), (640, 480))


@pytest.mark.parametrize(("change", "cause"), [({"fx": 0}, "positive"), ({"distortion": [1]}, "4, 5 or 8")])
def test_a_bad_camera_names_its_fault(tmp_path, change, cause):
    fill(tmp_path, {"camera.json": json.dumps({"fx": 1, "fy": 1, "cx": 1, "cy": 1} | change)})
    with pytest.raises(MvdetError, match=cause):
        read_camera(tmp_path / "camera.json")


def test_detecting_in_one_photo_imports_nothing_heavy():
    modules = ["cameras", "detections", "meshes", "model_folder", "outputs", "photos", "sets", "video"]
    script = (
        f"import sys, mvdet.evaluation.drawing, {', '.join(f'mvdet.io.{name}' for name in modules)}\n"
        "print(*{'trimesh', 'matplotlib', 'pycocotools', 'torchvision', 'scipy', 'av'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""


@pytest.mark.parametrize(("layers", "width"), [(1, 20_000), (10**9, 1)])
def test_a_description_cannot_ask_for_more_weights_than_were_saved(tmp_path, layers, width):
    save_model(tmp_path, "dense", {}, torch.nn.Linear(8, 8).state_dict(), {})
    saved = load_model(tmp_path)
    with restoring(tmp_path, saved):
        torch.nn.Linear(8, 8).load_state_dict(saved.tensors)
    with pytest.raises(MvdetError, match="far more weights"), restoring(tmp_path, saved):
        for _ in range(layers):
            torch.nn.Linear(width, width)
    assert torch.nn.Linear(2000, 2000).weight.numel() == 4_000_000


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_a_models_file_past_its_limit_is_not_read(tmp_path, name):
    save_model(tmp_path, "dense", {}, {"a": torch.ones(4)}, {})
    with (tmp_path / name).open("ab") as file:
        file.truncate(9 * 2**30)
    with pytest.raises(MvdetError, match="past the limit"):
        load_model(tmp_path)
