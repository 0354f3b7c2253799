"""BOP's depth maps, amodal masks, boxes and areas, for a batch of scenes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mvdet.geometry.boxes import box_of_mask, box_of_points, box_size
from mvdet.geometry.camera import box_corners, project, transform
from mvdet.io.writers.base import Geometry, corner_and_size
from mvdet.pipelines.synthesis.cad_scenes import CadScenes, gather_slot_values
from mvdet.pipelines.synthesis.streams import copy_to_host
from mvdet.render.renderer import OPTIONAL_MAPS
from mvdet.render.scenes import SceneMaker, Scenes


def compute_geometry(source: CadScenes, scenes: Scenes, spans: Sequence[slice]) -> list[Geometry]:
    """The geometry of each scene's labelled objects, on the host.

    Args:
        source: What rendered `scenes`.
        scenes: B scenes, rendered with depth and with no stretch.
        spans: Each scene's range among the labelled objects of the batch.
    """
    layout = scenes.layout
    image_indices, slots = scenes.labelled.nonzero().unbind(1)
    radii = source.shapes.radii.to(scenes.images.device)[layout.labels] * scenes.labelled
    pixel_radii = gather_slot_values(radii, scenes.slots)
    depth = copy_to_host(scenes.depth * pixel_radii)
    silhouettes = scenes.silhouettes[image_indices, slots]

    height, width = silhouettes.shape[1:]
    boxes = box_of_mask(silhouettes)
    areas = _count_pixels(silhouettes)
    is_truncated = (boxes[:, :2] == 0).any(1) | (boxes[:, 2] == width) | (boxes[:, 3] == height)
    truncated = is_truncated.nonzero()[:, 0]
    if len(truncated):
        whole_boxes, whole_areas = _measure_whole(source.maker, scenes, image_indices[truncated], slots[truncated])
        boxes[truncated] = whole_boxes
        areas[truncated] = torch.maximum(areas[truncated], whole_areas)

    silhouettes = copy_to_host(silhouettes)
    mesh_indices = layout.meshes[image_indices, slots].tolist()
    xywh_boxes = list(map(corner_and_size, boxes.tolist()))
    pixel_counts = areas.round().long().tolist()
    return [
        Geometry(
            depth=depth[index],
            meshes=mesh_indices[span],
            silhouettes=silhouettes[span],
            boxes=xywh_boxes[span],
            areas=pixel_counts[span],
        )
        for index, span in enumerate(spans)
    ]


def _measure_whole(maker: SceneMaker, scenes: Scenes, image_indices: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes (N, 4) and areas (N,) of N truncated objects, from one rendering shifted and scaled to contain each."""
    layout = scenes.layout
    height, width = scenes.slots.shape[1:]
    mesh_indices = layout.meshes[image_indices, slots]
    rotations = layout.rotation[image_indices, slots]
    translations = layout.translation[image_indices, slots]
    cameras = layout.camera[image_indices]
    bounds = maker.bank.bounds[mesh_indices]
    corners = transform(box_corners(bounds[:, 1] - bounds[:, 0]), rotations, translations)
    extents = box_of_points(project(corners, cameras))
    origins = extents[:, :2].floor()
    scales = (extents.new_tensor([width, height]) / (box_size(extents) + 1)).amin(1, keepdim=True).clamp(max=1)
    cameras[:, :2, 2] -= origins
    cameras[:, :2] *= scales[..., None]
    masks = maker.render(mesh_indices, rotations, translations, cameras, (height, width), skip=OPTIONAL_MAPS).mask
    return box_of_mask(masks) / scales + origins.repeat(1, 2), _count_pixels(masks) / scales[:, 0] ** 2


def _count_pixels(masks: Tensor) -> Tensor:
    """(N,) the areas of `masks` (N, H, W), as floats."""
    return masks.flatten(1).count_nonzero(1).float()
