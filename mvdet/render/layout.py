"""Where the objects of a scene stand: groups of a lead, its neighbours on the same ground, and a stray shape."""

from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from mvdet.geometry.camera import intrinsics, unproject
from mvdet.geometry.viewpoint import view_to_pose, view_to_rotation
from mvdet.render.draws import Draws
from mvdet.render.views import ViewSettings, sample_views
from mvdet.utils.device import copy_to_device

CLUTTER = -1
"""The label of a shape that belongs to no class."""
BORDER_GREY = 0.5
"""What a crop shows beyond the edge of its photo."""
GROUP = 4
"""Slots in a group; the lead is the first."""


@dataclass(frozen=True)
class SceneSettings:
    """Chances are per group."""

    width: int = 640
    height: int = 480
    groups: int = 2
    object_size: list[float] = field(default_factory=lambda: [0.15, 0.8])
    """The range of a lead's longer side, as a share of the picture's shorter side."""
    close_ups: float = 0.0
    """The chance that a lead is centred and fills most of the picture, as in a zoomed crop."""
    focal: list[float] = field(default_factory=lambda: [1.0, 3.5])
    """The range of the focal length, in lengths of the picture's longer side."""
    empty: float = 0.0
    """The chance that clutter, or nothing, takes a lead's place."""
    neighbours: float = 0.25
    clutter: float = 0.3
    occluders: float = 0.3
    """The chance that a cut-out of a backdrop hides part of the lead."""
    halved: float = 0.1
    """The chance that one whole side of the lead is hidden, as by a table or the photo's edge."""
    plain: float = 0.1
    """The chance of a smooth backdrop, as sky and studio walls are."""
    stretch: float = 0.1
    """How far the proportions of a class with several meshes vary."""
    repaint: float = 0.7
    """The chance of new colours. A class of one mesh with colours of its own mostly keeps them."""
    borders: float = 0.0
    """The chance of grey borders, as a crop has where it passes a photo's edge."""
    blur: float = 1.0
    """The widest blur, in pixels."""


@dataclass(frozen=True)
class Layout:
    """B scenes of S slots. Poses take normalised meshes, once stretched, to the camera."""

    camera: Tensor
    """(B, 3, 3)"""
    present: Tensor
    """(B, S) False for an empty slot"""
    labels: Tensor
    """(B, S) the class, or `CLUTTER`"""
    meshes: Tensor
    """(B, S)"""
    rotation: Tensor
    """(B, S, 3, 3)"""
    translation: Tensor
    """(B, S, 3)"""
    stretch: Tensor
    """(B, S, 3) factors along the object's axes"""
    shown: Tensor
    """(B, groups, 4) the part of each lead's box that is not cut off, in pixels; infinite on the uncut sides"""

    def to(self, device: torch.device) -> "Layout":
        return Layout(*(copy_to_device(getattr(self, item.name), device) for item in fields(self)))


class Arranger:
    """Draws layouts of meshes with the given hulls (M, P, 3) and labels (M,), on the CPU."""

    def __init__(self, hulls: Tensor, labels: Tensor, views: ViewSettings) -> None:
        self.hulls, self.labels, self.views = hulls, labels, views
        self.classes = int(labels.max()) + 1
        self.halves = hulls.abs().amax(1)
        self.siblings = (labels[:, None] == labels).sum(1)

    def __call__(self, count: int, settings: SceneSettings, draws: Draws) -> Layout:
        frame = torch.tensor([settings.width, settings.height], dtype=torch.float32)
        focal = draws.log_uniform(settings.focal[0], settings.focal[1], count) * frame.max()
        camera = intrinsics(focal, frame / 2)
        groups = count * settings.groups
        present, labels = self._cast(groups, settings, draws)
        meshes = ((self.labels == labels[..., None]) * draws.uniform(1, 2, groups, GROUP, len(self.labels))).argmax(-1)
        stretch = 1 + settings.stretch * draws.uniform(-1, 1, groups, GROUP, 3) * (self.siblings[meshes, None] > 1)
        halves = self.halves[meshes]
        stretch = stretch * (halves.norm(dim=-1) / (halves * stretch).norm(dim=-1))[..., None]
        lead_hull = self.hulls[meshes[:, 0]] * stretch[:, :1]
        turn, centre, shown = self._lead(
            lead_hull, camera.repeat_interleave(settings.groups, 0), frame, settings, draws
        )
        lead = turn, centre
        others = self._neighbours(*lead, halves * stretch, draws), self._stray(*lead, draws)
        rotation, translation = (
            torch.cat([first[:, None], *rest], 1) for first, *rest in zip(lead, *others, strict=True)
        )
        present &= translation[..., 2] > 1.2
        columns = (present, labels, meshes, rotation, translation, stretch)
        shape = count, settings.groups
        present, labels, meshes, rotation, translation, stretch = (c.unflatten(0, shape).flatten(1, 2) for c in columns)
        return Layout(camera, present, labels, meshes, rotation, translation, stretch, shown.unflatten(0, shape))

    def _cast(self, groups: int, settings: SceneSettings, draws: Draws) -> tuple[Tensor, Tensor]:
        """Which slots (G, 4) are taken, and by which class."""
        labels = draws.integers(self.classes, groups, GROUP)
        labels = torch.where(draws.chance(0.8, groups, GROUP), labels[:, :1], labels)
        empty = draws.chance(settings.empty, groups)
        labels[empty], labels[:, -1] = CLUTTER, CLUTTER
        chances = torch.tensor([1, settings.neighbours, settings.neighbours, settings.clutter])
        present = draws.uniform(0, 1, groups, GROUP) < chances
        return present & ~(empty & draws.chance(0.6, groups))[:, None], labels

    def _lead(
        self, hull: Tensor, camera: Tensor, frame: Tensor, settings: SceneSettings, draws: Draws
    ) -> tuple[Tensor, Tensor, Tensor]:
        count = len(hull)
        view = sample_views(self.views, count, draws)
        low, high = (hull @ view_to_rotation(view).mT)[..., :2].aminmax(dim=1)
        # Left, top, right, bottom: things are mostly hidden from below.
        side = torch.tensor([2.5, 0.7, 2.5, 4.0]).multinomial(count, True, generator=draws.generator)
        cut = (side[:, None] == torch.arange(4)) & draws.chance(settings.halved, count, 1)
        lost = cut * draws.uniform(0.15, 0.6, count, 1) * (high - low).repeat(1, 2)
        low, high = low + lost[:, :2], high - lost[:, 2:]
        close = draws.chance(settings.close_ups, count)
        anywhere = draws.log_uniform(settings.object_size[0], settings.object_size[1], count)
        share = torch.where(close, draws.uniform(0.6, 0.92, count), anywhere)
        scale = share * frame.min() / (high - low).amax(1)
        spot = torch.where(close[:, None], 0.5 + 0.05 * draws.normal(count, 2), draws.uniform(0.1, 0.9, count, 2))
        ray = unproject((spot * frame - scale[:, None] * (low + high) / 2)[:, None], camera)[:, 0]
        centre = ray * (camera[:, 0, 0] / scale).clamp(min=1.8)[:, None]
        reach = (high - low) / 2 * scale[:, None]
        shown = torch.cat([spot * frame - reach, spot * frame + reach], -1)
        return view_to_pose(view, centre), centre, shown.where(cut, torch.tensor([-1, -1, 1, 1]) * torch.inf)

    @staticmethod
    def _neighbours(rotation: Tensor, centre: Tensor, halves: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Two more on opposite sides of the lead, mostly in a row with it, as things are parked and stored."""
        count = len(centre)
        bearing = 90.0 * draws.integers(4, count, 1) + 15 * draws.normal(count, 2) + torch.tensor([0, 180])
        turn = torch.where(draws.chance(0.6, count, 1), 8 * draws.normal(count, 2), draws.uniform(0, 360, count, 2))
        sine, cosine = turn.deg2rad().sin(), turn.deg2rad().cos()
        zero = torch.zeros_like(turn)
        spin = torch.stack([cosine, zero, sine, zero, zero + 1, zero, -sine, zero, cosine], -1).unflatten(-1, (3, 3))
        way = torch.stack([bearing.deg2rad().sin(), zero, bearing.deg2rad().cos()], -1)
        own, theirs = halves[:, :1], halves[:, 1:3]
        reach = (way.abs() * own).sum(-1) + ((way[..., None, :] @ spin)[..., 0, :].abs() * theirs).sum(-1)
        offset = way * (reach * draws.log_uniform(1.0, 2.2, count, 2))[..., None]
        offset[..., 1] = theirs[..., 1] - own[..., 1]
        return rotation[:, None] @ spin, centre[:, None] + offset @ rotation.mT

    def _stray(self, rotation: Tensor, centre: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        count = len(centre)
        aside = torch.cat([draws.uniform(-1.3, 1.3, count, 2), torch.zeros(count, 1)], -1)
        position = (centre + aside) * draws.log_uniform(0.85, 2.5, count, 1)
        return view_to_pose(sample_views(self.views, count, draws), position)[:, None], position[:, None]
