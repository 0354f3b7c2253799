"""Rendered scenes as labelled samples."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.geometry.boxes import box_of_points, share_inside
from mvdet.geometry.camera import project, transform
from mvdet.geometry.viewpoint import pose_to_view
from mvdet.io.records import Annotation, Camera
from mvdet.io.writers.base import Sample, corner_and_size
from mvdet.io.writers.rle import PartNames
from mvdet.pipelines.synthesis.hiding import is_difficult
from mvdet.pipelines.synthesis.jpeg import quantize_images
from mvdet.render.backdrops import Backdrops
from mvdet.render.catalogue import Catalogue
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.render.scenes import SceneMaker, Scenes
from mvdet.render.views import ViewSettings


@dataclass(frozen=True)
class BatchAnnotations:
    """The K annotations of B scenes of S slots, on the host, in the order of their scenes and slots."""

    is_annotated: Tensor
    """(B, S) bool, with K true values"""
    annotations: list[Annotation]
    part_names: list[PartNames]
    """One for each annotation."""
    spans: list[slice]
    """Each scene's range of the K annotations."""
    cameras: list[Camera]


class CadScenes:
    """Labelled scenes of a catalogue's meshes. Without `backdrops`, generated ones lie behind them."""

    def __init__(
        self,
        catalogue: Catalogue,
        backdrops: Backdrops | None = None,
        scene: SceneSettings | None = None,
        views: ViewSettings | None = None,
        device: torch.device | str = "cpu",
        renderer: str = "auto",
    ) -> None:
        self.classes, self.shapes = catalogue.names, catalogue.shapes
        self.scene = scene or SceneSettings()
        backdrops = backdrops or Backdrops.generated()
        self.maker = SceneMaker(catalogue, backdrops, views or ViewSettings(), device, renderer)
        self.mesh_names = [mesh.name or None for mesh in catalogue.meshes]
        self.part_names = [mesh.part_names if len(mesh.part_names) > 1 else () for mesh in catalogue.meshes]

    def __call__(self, count: int, draws: Draws) -> list[Sample]:
        return self.samples(self.maker(count, self.scene, draws, with_xyz=False))

    def samples(self, scenes: Scenes) -> list[Sample]:
        """Every object of which a pixel shows is labelled."""
        # A CPU narrows floats to bytes three times faster by way of 16 bits.
        images = quantize_images(scenes.images, torch.int16).byte().cpu()
        instance_maps = compute_instance_maps(scenes).cpu()
        part_maps = scenes.parts.short().cpu()
        labels = self.annotate(scenes)
        return [
            Sample(
                picture=images[index],
                annotations=tuple(labels.annotations[span]),
                objects=instance_maps[index],
                parts=part_maps[index],
                part_names=tuple(labels.part_names[span]),
                camera=labels.cameras[index],
            )
            for index, span in enumerate(labels.spans)
        ]

    def annotate(self, scenes: Scenes) -> BatchAnnotations:
        """Annotate the labelled slots of all `scenes`, with a fixed number of tensor ops and small copies."""
        is_annotated = scenes.labelled.cpu()
        layout = scenes.layout.to(torch.device("cpu"))
        labels = layout.labels[is_annotated]
        mesh_indices = layout.meshes[is_annotated].tolist()
        rotations = layout.rotation[is_annotated]
        centres = layout.translation[is_annotated]
        views = pose_to_view(rotations, centres).double().round(decimals=3)
        rotations, translations = self.shapes.reported_pose(labels, rotations, centres)
        measurements = (scenes.boxes, scenes.visible, self.difficult(scenes))
        columns = (labels, views, rotations.flatten(1), translations, *(x.cpu()[is_annotated] for x in measurements))
        rows = zip(mesh_indices, *(column.tolist() for column in columns), strict=True)
        annotations = [
            Annotation(
                category=self.classes[label],
                bbox=corner_and_size(box),
                azimuth=view[0] % 360,
                elevation=view[1],
                roll=view[2],
                R=tuple(rotation),
                t=tuple(translation),
                difficult=difficult,
                visible=round(visible_fraction, 4),
                instance=self.mesh_names[mesh_index],
            )
            for mesh_index, label, view, rotation, translation, box, visible_fraction, difficult in rows
        ]
        return BatchAnnotations(
            is_annotated=is_annotated,
            annotations=annotations,
            part_names=[self.part_names[mesh_index] for mesh_index in mesh_indices],
            spans=[slice(*ends) for ends in pairwise([0, *is_annotated.sum(1).cumsum(0).tolist()])],
            cameras=[Camera(fx=fx, fy=fy, cx=cx, cy=cy) for (fx, _, cx), (_, fy, cy), _ in layout.camera.tolist()],
        )

    def difficult(self, scenes: Scenes) -> Tensor:
        """(B, S) which objects are tiny, or nearly hidden by others and by the frame."""
        layout, (height, width) = scenes.layout, scenes.slots.shape[1:]
        hulls = self.maker.hulls[layout.meshes] * layout.stretch[..., None, :]
        whole = box_of_points(project(transform(hulls, layout.rotation, layout.translation), layout.camera[:, None]))
        return is_difficult(scenes.boxes, scenes.visible * share_inside(whole, whole.new_tensor([0, 0, width, height])))


def compute_instance_maps(scenes: Scenes) -> Tensor:
    """(B, H, W) int16: k on the k-th labelled slot of each scene, counting from 1, else 0."""
    is_annotated = scenes.labelled
    return gather_slot_values((is_annotated.cumsum(1) * is_annotated).short(), scenes.slots)


def gather_slot_values(values: Tensor, slot_maps: Tensor) -> Tensor:
    """(B, H, W) the entry of `values` (B, S) for each pixel's slot in `slot_maps` (B, H, W), and 0 where that is -1."""
    return pad(values, (1, 0)).gather(1, (slot_maps.flatten(1) + 1).long()).view(slot_maps.shape)
