"""Labelled scenes: a catalogue's meshes among distractors, lit, shadowed and partly occluded, over backgrounds."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mvdet.geometry.boxes import box_of_mask
from mvdet.geometry.sphere import extreme_points
from mvdet.render.backdrops import Backdrops
from mvdet.render.bank import MeshBank
from mvdet.render.catalogue import Catalogue, normalise
from mvdet.render.draws import Draws
from mvdet.render.imaging import degrade
from mvdet.render.layout import BORDER_GREY, CLUTTER, Arranger, Layout, SceneSettings
from mvdet.render.lighting import Paint
from mvdet.render.renderer import render
from mvdet.render.scene_effects import compute_ground_light, sample_borders, sample_occluders, smooth_backgrounds
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.styling import random_lights, random_paint
from mvdet.render.views import ViewSettings
from mvdet.utils.compilation import compile_on_cuda
from mvdet.utils.device import copy_to_device

CLUTTER_SHAPES = 48
PATTERN_SIZE = 128
EXACT_PART_REPAINT_FACTOR = 0.15
"""Scales the probability of new colours for a class of one mesh that has colours of its own."""


@dataclass(frozen=True)
class Scenes:
    """B images of S instance slots each, with their labels."""

    images: Tensor
    """(B, 3, H, W)"""
    layout: Layout
    slots: Tensor
    """(B, H, W) int16: the slot that each pixel shows, or -1"""
    xyz: Tensor
    """(B, 3, H, W) the point that each pixel shows, on the normalised and stretched mesh"""
    depth: Tensor
    """(B, H, W) that point's z in the camera's frame. Both maps have pixels only if they were requested."""
    parts: Tensor
    """(B, H, W) int16 indices into the mesh's part names. All three are valid where `slots` is not -1."""
    silhouettes: Tensor
    """(B, S, H, W) each instance's mask without occlusion"""
    boxes: Tensor
    """(B, S, 4) left, top, right and bottom of the visible pixels"""
    visible: Tensor
    """(B, S) the fraction of each silhouette that is not occluded"""

    @property
    def labelled(self) -> Tensor:
        """(B, S) the slots that show an object of a class."""
        return (self.layout.labels != CLUTTER) & (self.visible > 0)


class SceneMaker:
    """Makes batches of scenes on a device, each in one rasterization. The same `Draws` key gives the same scenes.

    `renderer` is the `backend` of `render`.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        backdrops: Backdrops,
        views: ViewSettings,
        device: torch.device | str = "cpu",
        renderer: str = "auto",
    ) -> None:
        self.device = torch.device(device)
        clutter = [normalise(make_shape("clutter", seed))[0] for seed in range(CLUTTER_SHAPES)]
        meshes = [*catalogue.meshes, *clutter]
        hulls = torch.cat([catalogue.shapes.hulls, torch.stack([extreme_points(mesh.vertices) for mesh in clutter])])
        labels = torch.cat([catalogue.shapes.labels, torch.full((len(clutter),), CLUTTER)])
        self.arrange = Arranger(hulls, labels, views)
        self.hulls = hulls.to(self.device)
        self.bank = MeshBank.pack(meshes).to(self.device)
        self.render = partial(render, self.bank, backend=renderer)
        self.backdrops = backdrops.to(self.device)
        has_colours = [m.colours is not None or any(part.texture is not None for part in m.materials) for m in meshes]
        keeps_colours = torch.tensor(has_colours) & (self.arrange.siblings == 1)
        self.repaint_factors = torch.where(keeps_colours, EXACT_PART_REPAINT_FACTOR, 1)

    @torch.no_grad()
    def __call__(
        self,
        count: int,
        settings: SceneSettings,
        draws: Draws,
        behind: Tensor | None = None,
        *,
        with_xyz: bool = True,
        with_depth: bool = False,
    ) -> Scenes:
        """Generate a batch, with no device-to-host copy.

        Args:
            count: The number of scenes.
            settings: Their size and their distribution.
            draws: The random stream.
            behind: (count, 3, H, W) backgrounds to use instead of sampled ones.
            with_xyz, with_depth: Whether to fill those maps.
        """
        size = settings.height, settings.width
        host_layout = self.arrange(count, settings, draws)
        layout = host_layout.to(self.device)
        if behind is None:
            images = smooth_backgrounds(self.backdrops.sample(count, size, draws), settings.plain, draws)
        else:
            images = behind.clone()
        occluder_images = self.backdrops.sample(count, size, draws)
        repaint_probabilities = settings.repaint * self.repaint_factors[host_layout.meshes]
        is_repainted = copy_to_device(draws.uniform(0, 1, *layout.meshes.shape) < repaint_probabilities, self.device)
        patterns = occluder_images[..., :PATTERN_SIZE, :PATTERN_SIZE]
        rendering = self.render(
            layout.meshes.where(layout.present, -1),
            layout.rotation * layout.stretch[..., None, :],
            layout.translation,
            layout.camera,
            size,
            random_lights(layout.rotation[:, 0, :, 1], images[..., ::2, ::2], draws),
            random_paint(Paint.of(self.bank, layout.meshes), is_repainted, patterns, draws),
            skip=("normals", *["xyz"] * (not with_xyz), *["depth"] * (not with_depth)),
        )
        slots = rendering.instances
        assert slots is not None and rendering.silhouettes is not None
        if with_xyz:
            slot_indices = slots.flatten(1).long().clamp_(min=0)[:, None].expand(-1, 3, -1)
            rendering.xyz.mul_(layout.stretch.mT.gather(2, slot_indices).view_as(rendering.xyz))

        half_extents = copy_to_device(self.arrange.halves[host_layout.meshes] * host_layout.stretch, self.device)
        images.mul_(compute_ground_light(layout, half_extents, size, draws)).lerp_(rendering.colour, rendering.alpha)
        if settings.occluders or settings.halved:
            opacity = sample_occluders(host_layout, self.arrange.hulls, settings, draws, self.device)
            images.lerp_(occluder_images, opacity)
            slots = slots | -(opacity[:, 0] > 0.5).short()  # -1 has every bit set. This is faster than masked_fill.
        images = degrade(images, settings.blur, draws)
        if settings.borders:
            is_outside = sample_borders(host_layout, settings, draws, self.device)
            images.masked_fill_(is_outside, BORDER_GREY)
            slots.masked_fill_(is_outside[:, 0], -1)
        boxes, visible = _measure_instances(slots, rendering.silhouettes)
        return Scenes(
            images=images,
            layout=layout,
            slots=slots,
            xyz=rendering.xyz,
            depth=rendering.depth,
            parts=rendering.parts.short(),
            silhouettes=rendering.silhouettes,
            boxes=boxes,
            visible=visible,
        )


@compile_on_cuda(lambda slots, silhouettes: silhouettes.numel())
def _measure_instances(slots: Tensor, silhouettes: Tensor) -> tuple[Tensor, Tensor]:
    """`Scenes.boxes` and `Scenes.visible`, from `Scenes.slots` and `Scenes.silhouettes`."""
    indices = torch.arange(silhouettes.shape[1], dtype=slots.dtype, device=slots.device)
    masks = (slots[:, None] ^ indices[:, None, None]).logical_not()  # A CPU's `==` is several times slower.
    return box_of_mask(masks), _count_pixels(masks) / _count_pixels(silhouettes).clamp(min=1)


def _count_pixels(masks: Tensor) -> Tensor:
    """(...) from `masks` (..., H, W). A row's count fits in 16 bits, which a CPU sums much faster than 64."""
    return masks.sum(-1, dtype=torch.int16).sum(-1)
