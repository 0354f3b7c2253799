"""BOP scenes: frames with cameras, 6-DoF poses and visibility."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mvdet.io.cameras import parse_camera
from mvdet.io.files import numbers, optional_number, read_json, reading
from mvdet.io.formats.masks import label_mask
from mvdet.io.formats.source import Source
from mvdet.io.photos import is_photo
from mvdet.io.records import Annotation, Photo, PhotoSet

log = logging.getLogger(__name__)

LEAST_VISIBLE = 0.1
"""BOP does not score an object that shows less of itself."""


def class_name(number: int | str) -> str:
    return f"obj_{int(number):06d}"


def find(source: Source) -> list[Path]:
    scenes = [file for file in source.files if file.name == "scene_camera.json"]
    return [file for file in scenes if len(file.parts) <= len(source.folder.parts) + 3]


def read(source: Source, files: list[Path]) -> PhotoSet:
    chosen = files
    if source.split:  # `test` also names `test_primesense`
        splits = {file: file.resolve().parents[1].name for file in files}
        chosen = [file for file in files if splits[file] == source.split]
        chosen = chosen or [file for file in files if splits[file].startswith(f"{source.split}_")]
        if not chosen:
            raise source.no_such_split(sorted(set(splits.values())))
    photos = [photo for file in chosen for photo in _scene(source, file.parent)]
    tops = (source.folder, *files[0].resolve().parents[1:3])
    infos = (top / name / "models_info.json" for top in tops for name in ("models_eval", "models", "models_cad"))
    info = next((file for file in infos if file.is_file()), None)
    names = {label.category for photo in photos for label in photo.annotations}
    if info:
        with reading(info, "BOP's models_info.json"):
            names.update(map(class_name, read_json(info)))
    categories = {name: int(name.removeprefix("obj_")) for name in sorted(names)}
    return PhotoSet(tuple(photos), categories, "bop", models=info.parent if info else None)


def _optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _scene(source: Source, scene: Path) -> list[Photo]:
    poses, infos = _optional_json(scene / "scene_gt.json"), _optional_json(scene / "scene_gt_info.json")
    if poses and not infos:
        log.warning("%s: has no scene_gt_info.json, so its objects have poses but no 2D boxes", scene)
    pictures = {file.stem: file for kind in ("gray", "rgb") for file in (scene / kind).glob("*") if is_photo(file)}
    photos = []
    with reading(scene, "a BOP scene"):
        cameras = read_json(scene / "scene_camera.json")
        for frame in sorted(cameras, key=int):
            stem, objects = f"{int(frame):06d}", poses.get(frame, [])
            labels = [
                _annotation(pose, info, scene / "mask_visib" / f"{stem}_{index:06d}.png")
                for index, (pose, info) in enumerate(zip(objects, infos.get(frame, [{}] * len(objects)), strict=True))
            ]
            photo = source.photo_at(pictures.get(stem, scene / "rgb" / f"{stem}.png"))
            photos.append(replace(photo, id=int(frame), annotations=tuple(labels), camera=parse_camera(cameras[frame])))
    return photos


def _annotation(pose: dict[str, Any], info: dict[str, Any], mask: Path) -> Annotation:
    x, y, width, height = numbers(info.get("bbox_obj", [0] * 4), 4)
    visible = optional_number(info.get("visib_fract"))
    return Annotation(
        category=class_name(pose["obj_id"]),
        bbox=(x, y, max(width, 0), max(height, 0)),
        R=numbers(pose["cam_R_m2c"], 9),
        t=numbers(pose["cam_t_m2c"], 3),
        difficult=visible is not None and visible < LEAST_VISIBLE,
        visible=visible,
        mask=partial(label_mask, mask) if mask.is_file() else None,
    )
