"""Render, compare and move, from several starts; the start that ends most like the photo wins."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, max_pool2d

from mvdet.feature_maps.album import Album
from mvdet.feature_maps.compare.align import align
from mvdet.feature_maps.compare.ground import leaning
from mvdet.feature_maps.compare.lines import find_lines
from mvdet.feature_maps.zoom import windows_round
from mvdet.geometry.boxes import box_centre, box_of_points, box_size
from mvdet.geometry.camera import project, transform
from mvdet.render.bank import MeshBank
from mvdet.render.lighting import Lights
from mvdet.render.renderer import render

MARGIN = 1.35
CELLS = 16
"""Across a crop's map of where the object was seen."""
OFF_THE_GROUND = 0.15
"""The match that a pose loses by not standing as the photo's other parts do."""


@dataclass(frozen=True)
class Round:
    side: int
    """Of the crop, in pixels."""
    reach: int
    """How many of those an edge may lie from where it is drawn."""
    kept: int
    """How many of an object's starts go on."""


ROUNDS = (Round(64, 6, 3), Round(64, 5, 2), Round(64, 4, 2), Round(96, 4, 1), Round(128, 4, 1))


@dataclass(frozen=True)
class Guesses:
    """N poses of normalised meshes in an album's photos."""

    photos: Tensor
    meshes: Tensor
    hulls: Tensor
    """(N, P, 3)"""
    rotation: Tensor
    translation: Tensor
    favour: Tensor
    """(N,) added to its match when starts are ranked"""
    voters: Tensor
    """(N, M, 3) the x, y and weight of the patches that voted for the object"""
    ground: Tensor
    """(N, 3)"""

    def __getitem__(self, index: Tensor) -> "Guesses":
        return Guesses(*(values[index] for values in vars(self).values()))


@torch.no_grad()
def compare(bank: MeshBank, album: Album, guesses: Guesses, objects: int) -> tuple[Guesses, Tensor]:
    """Each object's refined pose, and how well (objects,) it matches: about 1 if it is right and sharply seen.

    The objects have equally many starts, one object's after another's.
    """
    numbers = torch.arange(objects, device=guesses.photos.device)[:, None]
    for step in ROUNDS:
        guesses, matches = _improve(bank, album, guesses, step)
        each = len(matches) // objects
        merit = matches + guesses.favour - OFF_THE_GROUND * leaning(guesses.rotation, guesses.ground)
        best = merit.view(objects, each).topk(min(step.kept, each)).indices
        best = (best + numbers * each).flatten()
        guesses, matches = guesses[best], matches[best]
    return guesses, matches


def _improve(bank: MeshBank, album: Album, guesses: Guesses, step: Round) -> tuple[Guesses, Tensor]:
    lens, pose, size = album.lenses[guesses.photos], (guesses.rotation, guesses.translation), (step.side, step.side)
    hulls = transform(guesses.hulls, *pose)
    straight, bent = box_of_points(project(hulls, lens.camera)), box_of_points(lens.project(hulls))
    # A wild guess can project far outside the photo, and a crop's cost grows with its window.
    frames = album.frames[guesses.photos, 2:].repeat(1, 2)
    windows = windows_round(bent.clamp(-frames, 2 * frames), MARGIN)
    corner, zoom = windows[:, None, :2], step.side / box_size(windows)[:, None]
    # The renderer has no distortion, so its camera is stretched to put the part's box where the lens does.
    scale, camera = zoom[:, 0] * (box_size(bent) + 1e-3) / (box_size(straight) + 1e-3), lens.camera.clone()
    camera[:, :2] *= scale[..., None]
    camera[:, :2, 2] += (box_centre(bent) - corner[:, 0]) * zoom[:, 0] - scale * box_centre(straight)
    dark = camera.new_zeros(1, 1, 3)
    lights = Lights(dark + 1, dark, dark[0] + 0.8)
    shot = render(bank, guesses.meshes, *pose, camera, size, lights, skip=("depth", "parts"))

    seen = _where_seen((guesses.voters[..., :2] - corner) * zoom / step.side, guesses.voters[..., 2])
    photo = album.crop(guesses.photos, windows, step.side)
    lines = find_lines(shot, photo, interpolate(seen, size, mode="bilinear"), step.reach)
    drawn = project(transform(lines.points, *pose), camera)

    def offsets(rotation: Tensor, translation: Tensor) -> Tensor:
        pixels = (lens.project(transform(lines.points, rotation, translation)) - corner) * zoom
        return ((pixels - drawn) * lines.across).sum(-1)

    rotation, translation = align(lines, offsets(*pose), camera, *pose)
    uncovered = seen * (1 - max_pool2d(adaptive_avg_pool2d(shot.alpha, CELLS), 3, 1, 1))
    unexplained = uncovered.sum((1, 2, 3)) / seen.sum((1, 2, 3)).clamp(min=1e-9)
    moved = replace(guesses, rotation=rotation, translation=translation)
    return moved, lines.match_at(offsets(rotation, translation)) - unexplained


def _where_seen(places: Tensor, weights: Tensor) -> Tensor:
    """(N, 1, CELLS, CELLS) in 0..1, from the voters' places (N, M, 2) as shares of the crop, and weights (N, M)."""
    centres = (torch.arange(CELLS, device=places.device) + 0.5) / CELLS
    across, down = (-((centres - places[..., None]) / 0.07).square()).clamp(min=-30).exp().unbind(2)
    density = (down * weights[..., None]).mT @ across
    return (2 * density / density.amax((1, 2), keepdim=True).clamp(min=1e-6)).clamp(max=1)[:, None]
