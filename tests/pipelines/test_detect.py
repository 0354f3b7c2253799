import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from mvdet import DetectSettings, Finder, MvdetError, detect
from mvdet.commands.main import main
from mvdet.geometry.camera import box_corners, project, transform
from mvdet.io.meshes import load_mesh
from mvdet.io.photos import UPRIGHT, find_photos, read_photo, to_image, write_picture
from mvdet.io.records import Annotation, Camera
from mvdet.io.video import VideoWriter, read_frames


@pytest.fixture
def photos(tmp_path):
    for name in ("a.png", "a.jpg", "deep/b c.png"):
        write_picture(tmp_path / "photos" / name, torch.rand(3, 96, 128))
    return tmp_path / "photos"


@pytest.fixture
def settings(quick_model, photos, tmp_path):
    return DetectSettings(str(quick_model), str(photos), str(tmp_path / "out"), threshold=0)


def rows_of(result):
    return json.loads(result.path.read_text())


def test_training_leaves_a_contact_sheet_and_no_pickle(quick_model):
    assert {"model.json", "model.safetensors", "meshes.jpg"} <= {file.name for file in quick_model.iterdir()}
    assert {file.suffix for file in quick_model.rglob("*.*")} <= {".json", ".safetensors", ".jpg", ".csv", ".yaml"}


def test_detections_follow_the_contract(settings):
    result = detect(settings)
    rows = rows_of(result)
    assert {row["file_name"] for row in rows} == {"a.png", "a.jpg", "deep/b c.png"}
    assert len(list((result.path.parent / "pictures").rglob("*.jpg"))) == 3
    for row in rows:
        x, y, width, height = row["bbox"]
        rotation = torch.tensor(row["R"]).view(3, 3)
        assert 0 <= row["score"] <= 1
        assert 0 <= x < x + width <= 128.01
        assert 0 <= y < y + height <= 96.01
        assert (row["camera"], len(row["box3d"]), len(row["t"])) == ("training", 8, 3)
        torch.testing.assert_close(rotation @ rotation.T, torch.eye(3), atol=1e-4, rtol=0)


def test_a_single_mesh_is_posed_in_its_own_frame_and_units(quick_model, cad_folder):
    camera = Camera(300, 310, 60, 50)
    (found,) = Finder.load(quick_model)(torch.rand(3, 96, 128), camera, given=[Annotation("Car ", (20, 30, 80, 40))])
    low, high = load_mesh(cad_folder / "car.ply").bounds()
    corners = transform(
        box_corners(high - low) + (low + high) / 2, torch.tensor(found.R).view(3, 3), torch.tensor(found.t)
    )
    pixels = project(corners, torch.tensor([[300.0, 0, 60], [0, 310, 50], [0, 0, 1]]))
    assert (found.category, found.bbox, found.camera) == ("car", (20, 30, 80, 40), "given")
    torch.testing.assert_close(pixels, torch.tensor(found.box3d), atol=0.1, rtol=1e-3)


def test_a_coco_set_keeps_its_ids_and_gives_its_boxes(settings, photos):
    boxes = [{"id": n, "image_id": 70, "category_id": n, "bbox": [10, 10, 50, 60]} for n in (1, 9)]
    categories = [{"id": 1, "name": "dog"}, {"id": 9, "name": "Chair"}]
    content = {"images": [{"id": 70, "file_name": "a.png"}], "annotations": boxes, "categories": categories}
    (photos / "annotations.json").write_text(json.dumps(content))
    (row,) = rows_of(detect(replace(settings, given_boxes=True, threshold=None)))
    assert (row["image_id"], row["category_id"], row["bbox"]) == (70, 9, [10, 10, 50, 60])
    searched = rows_of(detect(replace(settings, overwrite=True)))
    assert {(row["category"], row["category_id"]) for row in searched} <= {("chair", 9), ("car", 10)}


def test_every_kind_of_photo_gives_the_clean_pictures_detections(settings, tmp_path):
    pytest.importorskip("pillow_heif").register_heif_opener()
    (folder := tmp_path / "фото [1], a=b (2)").mkdir()
    (folder / "notes.txt").write_text("not a photo")
    grey = to_image(torch.rand(48, 64))
    clean, files = grey.convert("RGB"), {}
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        undo = UPRIGHT.get({6: 8, 8: 6}.get(orientation, orientation))
        files[f"exif{orientation}.png"] = clean if undo is None else clean.transpose(undo), {"exif": exif}
    files |= {f"{mode}.png": (grey.convert(mode), {}) for mode in ("L", "P", "LA", "RGBA")}
    files |= {
        "deep.png": (Image.fromarray(np.array(grey, np.uint16) * 257), {}),
        "ink.TIF": (clean.convert("CMYK"), {}),
    }
    files |= {"a.BMP": (clean, {}), "a.webp": (clean, {"lossless": True})}
    files["a.HEIC"] = clean, {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
    for name, (image, options) in files.items():
        image.save(folder / name, **options)
    keys = [f"model={settings.model}", f"input={folder}", "threshold=0", f"out={tmp_path / 'out, [é]'}"]
    assert main(["detect", *keys]) == 0
    found = {name: [] for name in files}
    for row in json.loads((tmp_path / "out, [é]/detections.json").read_text()):
        found[row.pop("file_name")].append(row | {"image_id": 0})
    assert found["exif1.png"] and [name for name in files if found[name] != found["exif1.png"]] == []


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (2500, 1700)])
def test_any_size_of_picture(quick_model, size):
    for found in Finder.load(quick_model)(torch.zeros(3, *size, dtype=torch.uint8), threshold=0):
        assert found.bbox[0] + found.bbox[2] <= size[1] + 0.02
        assert torch.tensor([*found.R, *found.t]).isfinite().all()


@pytest.mark.parametrize("comparisons", [0, 2])
def test_photos_searched_together_give_what_each_gives_alone(quick_model, labelled_photos, monkeypatch, comparisons):
    finder = Finder.load(quick_model, search={"worth_a_look": 0, "worth_posing": 0, "comparisons": comparisons})
    first, second, third = map(read_photo, find_photos(labelled_photos)[:3])
    lens = Camera(150, 150, 80, 64, (-0.2, 0, 0, 0))
    queries = [finder.prepare(first), finder.prepare(second[:, :90, :70]), finder.prepare(third, lens)]
    monkeypatch.setattr("mvdet.feature_maps.learned.voter.fast_autocast", lambda _: nullcontext())
    for query, together in zip(queries, finder.search(queries, 0), strict=True):
        (alone,) = finder.search([query], 0)
        assert [one.score for one in together] == pytest.approx([one.score for one in alone], rel=0.02)
        assert together[0].bbox == pytest.approx(alone[0].bbox, abs=0.5)
    assert finder.batch([first, third], threshold=0) == [finder(photo, threshold=0) for photo in (first, third)]
    assert finder.batch([]) == []


def test_an_unreadable_photo_is_skipped_and_the_status_says_so(quick_model, photos, tmp_path):
    (photos / "bad.jpg").write_bytes(b"\xff\xd8 cut short")
    assert main(["detect", f"model={quick_model}", f"input={photos}", "threshold=0", f"out={tmp_path / 'out'}"]) == 3
    assert "bad.jpg" in json.loads((tmp_path / "out/run.json").read_text())["skipped"][0]
    assert len({row["file_name"] for row in json.loads((tmp_path / "out/detections.json").read_text())}) == 3


def test_results_are_replaced_only_on_request(settings):
    detect(settings)
    with pytest.raises(MvdetError, match="overwrite=true"):
        detect(settings)


def test_results_inside_the_input_are_not_taken_for_photos(settings, photos):
    inside = replace(settings, out=str(photos / "result"), overwrite=True)
    assert detect(inside).photos == detect(inside).photos == 3


def test_a_video_comes_back_annotated(settings, tmp_path):
    with VideoWriter(tmp_path / "clip.mp4") as writer:
        for _ in range(3):
            writer.write(torch.rand(3, 64, 96))
    result = detect(replace(settings, input=str(tmp_path / "clip.mp4")))
    assert {row["frame"] for row in rows_of(result)} == {0, 1, 2}
    assert len(list(read_frames(tmp_path / "out/pictures/clip.mp4"))) == 3


def test_a_camera_of_another_shape_is_refused(quick_model):
    with pytest.raises(MvdetError, match="640×480"):
        Finder.load(quick_model)(torch.rand(3, 100, 100), Camera(500, 500, 320, 240, size=(640, 480)))


def test_loading_imports_nothing_that_the_model_names(quick_model, tmp_path, monkeypatch):
    shutil.copytree(quick_model, tmp_path / "model")
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    header = json.loads((tmp_path / "model/model.json").read_text())
    header["description"]["features"]["name"] = "trap"
    header["config"] |= {"plugins": ["trap"], "_target_": "trap.anything"}
    (tmp_path / "model/model.json").write_text(json.dumps(header))
    with pytest.raises(MvdetError, match="unknown feature extractor 'trap'"):
        Finder.load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()
