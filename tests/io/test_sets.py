import base64
import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from mvdet.errors import MvdetError
from mvdet.io import files
from mvdet.io.formats.masks import box_around, box_outline, decode_segmentation
from mvdet.io.outputs import output_folder
from mvdet.io.photos import read_photo
from mvdet.io.records import Camera
from mvdet.io.sets import open_photos, open_set, select

BOX = (4, 6, 10, 8)
OUTLINE = box_outline(BOX)
MASK = np.zeros((20, 40), bool)
MASK[6:14, 4:14] = True


def put(path, content=None):
    """Writes text, JSON, an array as a picture or, by default, a 40×20 photo."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None or isinstance(content, np.ndarray):
        Image.fromarray(MASK.astype(np.uint8) * 255 if content is None else content.astype(np.uint8)).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def labels(photo_set):
    return [label for photo in photo_set.photos for label in photo.annotations]


def names(photo_set):
    return [photo.file_name for photo in photo_set.photos]


def coco(*annotations, file_name="a.jpg", size=(40, 20)):
    return {
        "images": [{"id": 0, "file_name": file_name, "width": size[0], "height": size[1]}],
        "categories": [{"id": 0, "name": "car"}, {"id": 7, "name": "bus"}, {"id": 9, "name": " Car "}],
        "annotations": [
            {"id": n, "image_id": 0, "category_id": 0, "bbox": BOX, **a} for n, a in enumerate(annotations)
        ],
    }


def bndbox(*corners):
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*corners)


def voc(*objects):
    body = "".join(f"<object>{text}</object>" for text in objects)
    return f"<annotation><filename>stale.jpg</filename><size><width>0</width></size>{body}</annotation>"


def labelme(*shapes, **fields):
    keys = ("label", "shape_type", "points", "group_id", "description", "mask")
    return {"shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes], "imagePath": "a.jpg", **fields}


def encoded(array):
    Image.fromarray(array).save(stream := io.BytesIO(), "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def test_coco_masks_in_all_three_forms(tmp_path):
    runs = np.diff([0, *np.flatnonzero(np.diff(MASK.T.ravel())) + 1, MASK.size]).tolist()
    packed = coco_mask.encode(np.asfortranarray(MASK, np.uint8))["counts"].decode()
    forms = [[OUTLINE, [1, 1, 2, 2]], OUTLINE, *({"size": [20, 40], "counts": counts} for counts in (runs, packed))]
    put(tmp_path / "a.jpg")
    put(
        tmp_path / "any name.json",
        coco(*({"segmentation": form, "bbox": []} for form in forms), {"segmentation": [[]]}),
    )
    *masked, bare = labels(pickle.loads(pickle.dumps(open_set(tmp_path))))
    assert all(np.array_equal(label.mask(), MASK) and label.bbox == BOX for label in masked) and bare.mask is None


def test_coco_ids_fields_and_spellings(tmp_path):
    extra = {"azimuth": 10, "elevation": 0, "roll": -5, "difficult": 1, "instance": 3, "parts": {"door": [OUTLINE]}}
    content = coco(extra, {"category_id": 9, "iscrowd": 1, "bbox": [14, 14, -10, -8]})
    content["images"].append({"id": 55, "file_name": "C:\\data\\b.jpg"})
    put(tmp_path / "images/a.jpg"), put(tmp_path / "images/b.jpg")
    found = open_set(put(tmp_path / "annotations/a.json", content))
    first, second = labels(found)
    assert [(photo.id, photo.file_name) for photo in found.photos] == [(0, "images/a.jpg"), (55, "images/b.jpg")]
    assert found.categories == {"car": 0, "bus": 7} and found.format == "coco"
    assert (first.id, first.azimuth, first.elevation, first.roll, first.instance) == (0, 10, 0, -5, "3")
    assert first.difficult and np.array_equal(first.parts["door"](), MASK)
    assert (second.category, second.crowd, second.bbox, second.azimuth) == ("car", True, BOX, None)


@pytest.mark.parametrize(
    ("annotations", "photo"),
    [("annotations/instances_{}2017.json", "{}2017/a.jpg"), ("{}/_annotations.coco.json", "{}/a.jpg")],
)
def test_coco_splits(tmp_path, annotations, photo):
    for split in ("train", "val"):
        put(tmp_path / annotations.format(split), coco({})), put(tmp_path / photo.format(split))
    assert names(open_set(tmp_path, "val")) == [photo.format("val")]
    with pytest.raises(MvdetError, match="several COCO files"):
        open_set(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(coco({}))[:-9], "not readable as JSON"),
        (coco({"category_id": 3}), "category_id 3"),
        (coco({"bbox": [1, 2, float("nan"), 4]}), "finite"),
        (coco({"bbox": None}), "neither a bbox"),
        (coco({}) | {"categories": [{"id": 0, "name": None}]}, "no name"),
        ({"annotations": []}, "'images' is missing"),
    ],
)
def test_a_broken_coco_file_is_not_taken_for_a_folder_of_photos(tmp_path, content, cause):
    put(tmp_path / "a.jpg"), put(tmp_path / "labels.json", content)
    with pytest.raises(MvdetError, match=rf"labels\.json.*{cause}"):
        open_photos(tmp_path)


def test_limits_on_annotations(tmp_path):
    put(tmp_path / "a.jpg")
    path = put(tmp_path / "a.json", coco({"segmentation": {"size": [10**5, 10**5], "counts": [10**10]}}))
    with pytest.raises(MvdetError, match="limit is 160 megapixels"):
        labels(open_set(path))[0].mask()
    with path.open("ab") as file:
        file.truncate(files.MAX_JSON_BYTES + 1)
    with pytest.raises(MvdetError, match="past the limit of 1,024 MiB"):
        open_set(path)


def test_photos_elsewhere_or_missing(tmp_path, caplog):
    path = put(tmp_path / "set/a.json", coco({}, file_name="/../../away/a.jpg"))
    assert names(open_set(path)) == ["away/a.jpg"] and "1 of 1 photos are missing" in caplog.text
    with pytest.raises(MvdetError, match="images="):
        open_photos(path)
    photo = put(tmp_path / "shots/a.PNG")
    assert open_photos(path, images=photo.parent).photos[0].path == photo


@pytest.mark.parametrize(
    ("orientation", "drawn_on"), [*((n, "upright") for n in range(1, 9)), *((n, "stored") for n in range(5, 9))]
)
def test_labels_follow_the_upright_picture(tmp_path, orientation, drawn_on):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(MASK).save(tmp_path / "a.png", exif=exif)
    upright = read_photo(tmp_path / "a.png")[0].numpy() > 0
    pixels = np.argwhere(upright)[:, ::-1]
    box = box_around([pixels.min(0), pixels.max(0) + 1])
    drawn, size = (box, upright.shape[::-1]) if drawn_on == "upright" else (BOX, (40, 20))
    row = {"bbox": drawn, "segmentation": [box_outline(drawn)]}
    (label,) = labels(open_set(put(tmp_path / "a.json", coco(row, file_name="a.png", size=size))))
    assert label.bbox == pytest.approx(box) and np.array_equal(label.mask(), upright)


def test_labels_follow_a_photo_that_was_scaled(tmp_path, caplog):
    put(tmp_path / "a.jpg")
    row = {"bbox": [8, 12, 20, 16], "segmentation": [box_outline((8, 12, 20, 16))]}
    (label,) = labels(open_set(put(tmp_path / "a.json", coco(row, size=(80, 40)))))
    assert label.bbox == pytest.approx(BOX) and np.array_equal(label.mask(), MASK) and "scaled" in caplog.text


def test_voc(tmp_path):
    wheel = f"<part><name>wheel</name>{bndbox(5, 7, 6, 8)}</part>"
    first = f"{wheel}<name>car</name><pose>Left</pose><difficult>1</difficult>{bndbox(5, 7, 14, 14)}"
    put(
        tmp_path / "Annotations/a.xml",
        voc(first, f"<name> CAR</name><pose>Unspecified</pose>{bndbox(1.5, 1, 3, 2.25)}"),
    )
    put(tmp_path / "Annotations/b.xml", voc())
    put(tmp_path / "SegmentationObject/a.png", np.where(MASK, 1, 255))
    put(tmp_path / "ImageSets/Main/val.txt", "a\r\n\r\nc\r\n")
    for stem in "abc":
        put(tmp_path / f"JPEGImages/{stem}.jpg")
    found = open_set(tmp_path, "val")
    car, other = labels(found)
    assert names(found) == ["JPEGImages/a.jpg"] and found.categories == {"car": 1}
    assert (car.bbox, car.azimuth, car.difficult) == (BOX, 90, True)
    assert (other.bbox, other.azimuth, other.id) == ((0.5, 0, 2.5, 2.25), None, 2)
    assert np.array_equal(car.mask(), MASK) and car.parts["wheel"]().sum() == 4
    assert names(open_photos(tmp_path, "val")) == ["JPEGImages/a.jpg", "JPEGImages/c.jpg"]
    assert names(open_set(tmp_path / "Annotations")) == ["JPEGImages/a.jpg", "JPEGImages/b.jpg"]
    with pytest.raises(MvdetError, match="no split 'test'; choose one of val"):
        open_set(tmp_path, "test")


def test_pascal_text(tmp_path):
    text = """# PASCAL Annotation Version 1.00
Image filename : "VOC2006/PNGImages/a.png"
Image size (X x Y x C) : 40 x 20 x 3
Objects with ground truth : 2 { "PAScarRearTruncDifficult" "PASbicycleSide" }
Bounding box for object 1 "PAScarRearTruncDifficult" (Xmin, Ymin) - (Xmax, Ymax) : (5, 7) - (14, 14)
Pixel mask for object 1 "PAScarRearTruncDifficult" : "VOC2006/GTMasks/a.png"
Bounding box for object 2 "PASbicycleSide" (Xmin, Ymin) - (Xmax, Ymax) : (1, 1) - (2, 2)
"""
    put(tmp_path / "Annotations/a.txt", text), put(tmp_path / "PNGImages/a.png"), put(tmp_path / "GTMasks/a.png", MASK)
    found = open_set(tmp_path)
    car, bicycle = labels(found)
    assert names(found) == ["PNGImages/a.png"] and np.array_equal(car.mask(), MASK)
    assert (car.category, car.bbox, car.azimuth, car.difficult) == ("car", BOX, 180, True)
    assert (bicycle.category, bicycle.azimuth, bicycle.difficult) == ("bicycle", None, False)


@pytest.mark.parametrize(
    ("kind", "points", "box", "area"),
    [
        ("polygon", [[4, 6], [14, 6], [14, 14], [4, 14]], BOX, 80),
        ("oriented_rectangle", [[4, 6], [14, 6], [14, 14], [4, 14]], BOX, 80),
        ("rectangle", [[14, 14], [4, 6]], BOX, None),
        ("circle", [[10, 10], [13, 14]], (5, 5, 10, 10), 78),
        ("mask", [[4, 6], [13, 13]], BOX, 80),
        ("line", [[4, 6], [14, 14]], BOX, None),
        ("linestrip", [[4, 6], [9, 14], [14, 6]], BOX, None),
        ("point", [[4, 6]], (4, 6, 1, 1), None),
    ],
)
def test_every_labelme_shape(tmp_path, kind, points, box, area):
    put(tmp_path / "a.jpg")
    put(tmp_path / "a.json", labelme(("car", kind, points, None, "", encoded(np.ones((8, 10), bool)))))
    (label,) = labels(open_set(tmp_path))
    assert label.bbox == pytest.approx(box)
    assert label.mask is None if area is None else label.mask().sum() == pytest.approx(area, abs=3)


def test_labelme_groups_and_windows_paths(tmp_path):
    def square(x, y, side):
        return "polygon", np.reshape(box_outline((x, y, side, side)), (4, 2)).tolist()

    content = labelme(
        ("wheel", *square(1, 1, 2), 0),
        ("car", *square(0, 0, 5), 0, "azimuth=30, elevation = 5 instance=red"),
        ("Car", *square(10, 0, 5), 0),
        ("dog", *square(30, 10, 3), 0),
        ("car", *square(20, 0, 5)),
        imagePath="..\\shots\\a.jpg",
    )
    put(tmp_path / "drawn/a.json", content), put(tmp_path / "shots/a.jpg"), put(tmp_path / "shots/b.jpg")
    car, dog, lone = labels(open_set(tmp_path))
    assert (car.bbox, car.azimuth, car.elevation, car.instance) == ((0, 0, 15, 5), 30, 5, "red")
    assert car.mask().sum() == 50 and car.parts["wheel"]().sum() == 4
    assert (dog.category, lone.bbox) == ("dog", (20, 0, 5, 5))
    assert names(open_photos(tmp_path)) == ["shots/a.jpg", "shots/b.jpg"]


def test_labelme_with_only_its_embedded_picture(tmp_path):
    path = put(tmp_path / "a.json", labelme(("car", "rectangle", [[4, 6], [14, 14]]), imageData=encoded(MASK)))
    (photo,) = open_photos(tmp_path).photos
    assert photo.file_name == "a.jpg" and np.array_equal(read_photo(photo.path)[0] > 0, MASK)
    assert list(tmp_path.iterdir()) == [path]


def test_labelme_xml(tmp_path):
    polygon = "<polygon>" + "<pt><x>{}</x><y>{}</y></pt>" * 4 + "</polygon>"
    painted = "<segm><box><xmin>4</xmin><ymin>6</ymin><xmax>14</xmax><ymax>14</ymax></box><mask>m.png</mask></segm>"
    objects = [
        f"<name>\ncar\n</name><id>0</id>{polygon.format(*OUTLINE)}",
        f"<name>door</name><id>1</id><parts><ispartof>0</ispartof></parts>{polygon.format(*box_outline((5, 7, 2, 2)))}",
        f"<name>gone</name><id>2</id><deleted>1</deleted>{polygon.format(*OUTLINE)}",
        f"<name>sign</name><id>3</id>{painted}",
    ]
    put(tmp_path / "Annotations/street/a.xml", voc(*objects))
    put(tmp_path / "Images/street/a.jpg"), put(tmp_path / "Images/park/a.jpg"), put(tmp_path / "Masks/street/m.png")
    found = open_set(tmp_path)
    car, sign = labels(found)
    assert (found.format, names(found), car.category) == ("labelme", ["Images/street/a.jpg"], "car")
    assert car.bbox == sign.bbox == BOX and car.parts["door"]().sum() == 4
    assert np.array_equal(car.mask(), MASK) and np.array_equal(sign.mask(), MASK)


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
@pytest.mark.parametrize(
    ("name_file", "content"),
    [("data.yaml", "names: [bus, no]"), ("data.yaml", "names:\n  0: bus\n  1: no"), ("classes.txt", "\ufeffbus\r\nno")],
)
def test_yolo(tmp_path, layout, name_file, content):
    def path(kind, split, name):
        return f"{layout.format(kind=kind, split=split)}/{name}"

    put(tmp_path / name_file, content)
    put(tmp_path / path("labels", "train", "a.txt"), "0 0.5 0.5 1 1")
    put(tmp_path / path("labels", "valid", "a.txt"), "1 0.225 0.5 0.25 0.4\n\n0 0.1 0.3 0.35 0.3 0.35 0.7 0.1 0.7\n")
    for split, name in [("train", "a.jpg"), ("valid", "a.jpg"), ("valid", "empty.jpg")]:
        put(tmp_path / path("images", split, name))
    found = open_set(tmp_path, "val")
    box, outline = labels(found)
    assert names(found) == [path("images", "valid", name) for name in ("a.jpg", "empty.jpg")]
    assert (box.category, outline.category, found.categories) == ("no", "bus", {"bus": 0, "no": 1})
    assert box.bbox == pytest.approx(BOX) and outline.bbox == pytest.approx(BOX) and outline.mask().sum() == 80


@pytest.mark.parametrize(
    ("line", "cause"), [("2 0.5 0.5 0.1 0.1", "class 2"), ("0 20 10 5 5", "from 0 to 1"), ("0 0,5 0,5 0,1 0,1", "0,5")]
)
def test_a_bad_yolo_line_is_quoted(tmp_path, line, cause):
    put(tmp_path / "a.jpg"), put(tmp_path / "obj.names", "car"), put(tmp_path / "a.txt", line)
    with pytest.raises(MvdetError, match=rf"a\.txt.*{cause}"):
        open_set(tmp_path)


def test_bop(tmp_path):
    pose = {"obj_id": 5, "cam_R_m2c": np.eye(3).ravel().tolist(), "cam_t_m2c": [1, 2, 3]}
    for scene in (tmp_path / "test_kinect/000001", tmp_path / "test_kinect/000002", tmp_path / "train/000001"):
        put(scene / "scene_camera.json", {"3": {"cam_K": [50, 0, 20, 0, 51, 10, 0, 0, 1]}})
        put(scene / "scene_gt.json", {"3": [pose, pose]})
        put(scene / "scene_gt_info.json", {"3": [{"bbox_obj": BOX, "visib_fract": share} for share in (0.7, 0.05)]})
        put(scene / "rgb/000003.png"), put(scene / "depth/000003.png"), put(scene / "mask_visib/000003_000000.png")
    put(tmp_path / "models/models_info.json", {"1": {}, "5": {}})
    found = open_set(tmp_path, "test")
    seen, hidden = found.photos[0].annotations
    assert names(found) == [f"test_kinect/00000{scene}/rgb/000003.png" for scene in (1, 2)]
    assert len({photo.id for photo in found.photos}) == 2 and found.photos[0].camera == Camera(50, 51, 20.5, 10.5)
    assert found.categories == {"obj_000001": 1, "obj_000005": 5}
    assert (seen.category, seen.bbox, seen.t, seen.visible) == ("obj_000005", BOX, (1, 2, 3), 0.7)
    assert np.array_equal(seen.mask(), MASK) and hidden.difficult and not seen.difficult
    assert open_set(tmp_path / "train/000001").models == tmp_path / "models"


@pytest.mark.parametrize(
    ("listing", "paint"), [("roof\ndoor\nboot", [1, 2]), ("roof:9,0,0::\ndoor:0,9,0::", [[9, 0, 0], [0, 9, 0]])]
)
def test_parts_from_label_images(tmp_path, listing, paint):
    put(tmp_path / "a.jpg"), put(tmp_path / "a.json", coco({})), put(tmp_path / "parts/names.txt", listing)
    put(tmp_path / "parts/a.png", np.array(paint)[:, None].repeat(10, 0).repeat(40, 1))
    (label,) = labels(open_set(tmp_path))
    assert {name: part().sum() for name, part in label.parts.items()} == {"roof": 40, "door": 40}


def test_photos_among_files_that_are_not_labels(tmp_path):
    put(tmp_path / "a.jpg"), put(tmp_path / "sub/b.PNG")
    strays = {
        "a.txt": "a red car\n",
        "a.json": {"title": "a"},
        "a.xml": "<xmp/>",
        "sums.txt": "1 2 3 4 5",
        "b.json": "[",
    }
    for name, content in strays.items():
        put(tmp_path / name, content)
    assert open_photos(tmp_path).format == "photos" and names(open_photos(tmp_path)) == ["a.jpg", "sub/b.PNG"]
    assert names(open_photos(tmp_path / "**/*.PNG")) == ["sub/b.PNG"]
    assert names(open_photos(tmp_path / "sub/b.PNG")) == ["b.PNG"]
    with pytest.raises(MvdetError, match="holds no labels"):
        open_set(tmp_path)


def test_earlier_results_and_contact_sheets_are_not_photos_of_the_set(tmp_path):
    (
        put(tmp_path / "a.jpg"),
        put(tmp_path / "a.txt", "0 0.5 0.5 1 1\r0 0.5 0.5 1 1"),
        put(tmp_path / "contact_sheet.jpg"),
    )
    with output_folder(tmp_path / "result") as folder:
        put(folder / "pictures/b.jpg"), put(folder / "detections.json", [])
    assert names(open_photos(tmp_path)) == ["a.jpg"]


def test_an_empty_label_file_is_named(tmp_path):
    put(tmp_path / "a.xml", voc()), put(tmp_path / "b.xml", "")
    with pytest.raises(MvdetError, match=r"b\.xml: not readable"):
        open_set(tmp_path)


def test_a_coco_images_camera_and_ids_of_mixed_type(tmp_path):
    content = coco({"image_id": "0", "category_id": 7.0})
    content["images"][0]["camera"] = {"fx": 50, "fy": 50, "cx": 19.5, "cy": 9.5}
    (photo,) = open_set(put(tmp_path / "a.json", content)).photos
    assert photo.camera == Camera(50, 50, 20, 10) and photo.annotations[0].category == "bus"


def test_select(tmp_path):
    content = coco({"instance": "red"}, {"instance": "blue"}, {"category_id": 7})
    content["images"].append({"id": 1, "file_name": "b.jpg"})
    found = open_set(put(tmp_path / "a.json", content))
    cars = select(found, classes=["CAR"])
    assert [label.category for label in labels(cars)] == ["CAR"] * 2 and cars.categories == {"CAR": 0}
    assert len(cars.photos) == 2
    red = select(found, instances=["red"])
    assert len(red.photos) == len(labels(red)) == 1
    with pytest.raises(MvdetError, match="no class 'cat'; choose from car, bus"):
        select(found, classes=["cat"])


@given(st.integers(0, 19), st.integers(0, 9), st.integers(1, 20), st.integers(1, 10))
def test_a_boxs_outline_covers_exactly_its_pixels(x, y, width, height):
    mask = decode_segmentation([box_outline((x, y, width, height))], (40, 20), "")
    assert mask[y : y + height, x : x + width].all() and mask.sum() == width * height


def test_the_same_labels_in_three_formats(benchmark_data):
    def boxes(form):
        found = open_set(benchmark_data / "files" / "same-labels" / form)
        assert all(photo.path.is_file() for photo in found.photos)
        rows = sorted((p.path.name, a.category, *np.round(a.bbox, 2)) for p in found.photos for a in p.annotations)
        return [row[:2] for row in rows], np.array([(x, y, x + w, y + h) for *_, x, y, w, h in rows])

    keys, corners = boxes("voc")
    for form in ("coco.json", "yolo"):
        other_keys, other_corners = boxes(form)
        assert other_keys == keys and np.abs(other_corners - corners).max() <= 1.01


@pytest.mark.parametrize(
    ("folder", "photos", "objects"),
    [("labelme", 5, 24), ("labelme-xml", 1, 2), ("pascal-v1", 15, 21), ("coco-car-parts", 100, 811)],
)
def test_sets_from_other_tools(benchmark_data, folder, photos, objects):
    found = open_set(benchmark_data / "files" / folder)
    assert (len(found.photos), len(labels(found))) == (photos, objects)
    for label in labels(found)[:30]:
        if label.mask:
            pixels = np.argwhere(label.mask())[:, ::-1]
            assert box_around([pixels.min(0), pixels.max(0) + 1]) == pytest.approx(label.bbox, abs=12)


def test_a_painted_labelme_mask_keeps_to_the_pixel_limit(tmp_path):
    shape = ("car", "mask", [[4, 6], [13, 13]], None, "", encoded(np.ones((8, 10), bool)))
    (label,) = labels(open_set(put(tmp_path / "a.json", labelme(shape, imageWidth=10**6, imageHeight=10**6))))
    with pytest.raises(MvdetError, match="limit is 160 megapixels"):
        label.mask()


@pytest.mark.parametrize("counts", [[10, 5], [10, 5000]])
def test_an_rle_that_does_not_fill_its_picture_is_named(counts):
    with pytest.raises(MvdetError, match=r"a\.json: not readable as a mask"):
        decode_segmentation({"size": [20, 40], "counts": counts}, (40, 20), "a.json")
