"""BOP: scenes of 1,000 frames under `train/`, and each mesh under `models/`, in millimetres."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.io.files import write_json
from mvdet.io.formats.bop import class_name
from mvdet.io.writers.base import EncodedSample, Row, Rows, Writer
from mvdet.io.writers.coco import opencv_camera

FRAMES_PER_SCENE = 1000
_DEEPEST = 2**16 - 1


@dataclass(frozen=True)
class BopModel:
    """A mesh in the frame and units of the annotations' poses."""

    name: str
    category: str
    vertices: Tensor
    """(V, 3)"""
    faces: Tensor
    """(F, 3)"""
    colours: Tensor
    """(V, 3) sRGB in 0..1"""
    millimetres: float
    """The length of one unit."""


class BopWriter(Writer):
    """Takes samples with their `geometry`, named by their numbers."""

    requires_instance_map = True

    def __init__(self, folder: Path, classes: Sequence[str], quality: int, models: Sequence[BopModel]) -> None:
        super().__init__(folder, classes, quality)
        self.models = models
        # Meshes that come from a BOP set keep their ids, so that the new frames mix with that set's.
        own = [int(match[1]) for model in models if (match := re.fullmatch(r"obj_([0-9]{6})", model.name))]
        self.ids = own if len(set(own)) == len(models) else list(range(1, len(models) + 1))

    def picture_name(self, name: str) -> str:
        scene, frame = divmod(int(name), FRAMES_PER_SCENE)
        return f"train/{scene:06d}/rgb/{frame:06d}.jpg"

    def write_labels(self, name: str, sample: EncodedSample) -> Row:
        if sample.geometry is None or sample.camera is None:
            raise MvdetError("BOP needs each object's mesh and pose: write these pictures as COCO, YOLO or VOC")
        scene, frame = divmod(int(name), FRAMES_PER_SCENE)
        geometry, objects, folder = sample.geometry, sample.instance_map, f"train/{scene:06d}"
        scales = [self.models[mesh].millimetres for mesh in geometry.meshes]
        depth = geometry.depth.numpy() * np.array([0, *scales], np.float32).take(objects)
        depth_scale = 10.0 ** np.ceil(np.log10(max(float(depth.max()), 1) / _DEEPEST))
        self._save(f"{folder}/depth/{frame:06d}.png", np.rint(depth / depth_scale).astype(np.uint16))
        poses, infos = [], []
        for index, (label, mesh) in enumerate(zip(sample.annotations, geometry.meshes, strict=True)):
            seen = objects == index + 1
            for kind, mask in (("mask", geometry.silhouettes[index].numpy()), ("mask_visib", seen)):
                self._save(f"{folder}/{kind}/{frame:06d}_{index:06d}.png", mask * np.uint8(255))
            translation = [scales[index] * value for value in label.t or ()]
            poses.append({"cam_R_m2c": label.R, "cam_t_m2c": translation, "obj_id": self.ids[mesh]})
            visible, whole = sample.masks[index].area, geometry.areas[index]
            infos.append(
                {
                    "bbox_obj": [round(value) for value in geometry.boxes[index]],
                    "bbox_visib": [round(value) for value in label.bbox],
                    "px_count_all": whole,
                    "px_count_valid": visible,
                    "px_count_visib": visible,
                    "visib_fract": visible / whole,
                }
            )
        lens = opencv_camera(sample.camera)
        matrix = [lens["fx"], 0, lens["cx"], 0, lens["fy"], lens["cy"], 0, 0, 1]
        return {
            "folder": folder,
            "frame": frame,
            "sensor": lens | {"width": sample.size[0], "height": sample.size[1], "depth_scale": depth_scale},
            "scene_camera": {"cam_K": matrix, "depth_scale": depth_scale},
            "scene_gt": poses,
            "scene_gt_info": infos,
        }

    def finish(self, rows: Rows) -> None:
        write_json(self.folder / "camera.json", next(rows())["sensor"])
        for folder, group in itertools.groupby(rows(), lambda row: row["folder"]):
            frames = list(group)
            for table in ("scene_camera", "scene_gt", "scene_gt_info"):
                write_json(self.folder / folder / f"{table}.json", {row["frame"]: row[table] for row in frames})
        infos = {id: self._write_model(id, model) for id, model in zip(self.ids, self.models, strict=True)}
        write_json(self.folder / "models/models_info.json", infos)

    def _save(self, name: str, values: np.ndarray) -> None:
        Image.fromarray(values).save(self.path(name), compress_level=1)

    def _write_model(self, id: int, model: BopModel) -> Row:
        import trimesh  # slow to import

        vertices = model.vertices * model.millimetres
        colours = (model.colours * 255).round().byte()
        mesh = trimesh.Trimesh(vertices.numpy(), model.faces.numpy(), vertex_colors=colours.numpy(), process=False)
        mesh.export(self.path(f"models/{class_name(id)}.ply"), vertex_normal=True)
        low, high = vertices.aminmax(dim=0)
        info = {"name": model.name, "category": model.category, "diameter": _diameter(vertices)}
        for key, values in (("min", low), ("size", high - low)):
            info |= {f"{key}_{axis}": value for axis, value in zip("xyz", values.tolist(), strict=True)}
        return info


def _diameter(vertices: Tensor) -> float:
    """The greatest distance between two vertices."""
    from scipy.spatial import ConvexHull

    points = (vertices - vertices.mean(0)).double()
    if len(points) > 3:
        points = points[ConvexHull(points.numpy(), qhull_options="QJ").vertices.tolist()]  # QJ admits flat meshes
    return max(float(torch.cdist(some, points).max()) for some in points.split(256))
