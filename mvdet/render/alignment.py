"""Finding the meshes that lie otherwise than the rest of their class, by whole quarter turns."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, normalize, pad

from mvdet.io.mesh_record import Mesh
from mvdet.render.axes import AXES, object_axes
from mvdet.render.draws import Draws

_USUAL = [("y", "z"), ("z", "-y")]
_NAMES = dict.fromkeys([*_USUAL, *((up, front) for up, front in itertools.product(AXES, AXES) if up[-1] != front[-1])])
TURNS = torch.stack([object_axes(up, front) for up, front in _NAMES])
"""(24, 3, 3) the identity first, then the commonest mistake: of turns that fit alike, the earlier is taken."""
_RELATIVE = ((TURNS.mT[:, None] @ TURNS).flatten(2) @ TURNS.flatten(1).T).argmax(-1)
"""(24, 24) at [s, r], the index of turn r as seen from a mesh that has had turn s."""

CELLS, POINTS = 24, 30_000
MOST_VOTERS = 48
# A gain is the log of how many times nearer a turn brings a mesh to the others.
CLEAR, CLEAR_ALONE = 0.12, 0.7
"""A turn is made on a gain of CLEAR + CLEAR_ALONE / voters, by both kinds of likeness."""
DOUBTFUL, ALIKE = 0.2, 0.05
"""The mean gain at which a mesh is named, and the gain that is no more than noise."""
MAJORITY, UNLIKE = 0.6, 0.6
"""More than this share of the voters must gain too, and one must come within this squared distance."""


class Misfit(NamedTuple):
    mesh: int
    turn: Tensor
    """(3, 3) what would make it fit"""
    is_clear: bool


def misfits(meshes: Sequence[Mesh], fixed: Sequence[bool]) -> list[Misfit]:
    """Of one class's normalised meshes. Those that are `fixed` vote, and are never named.

    The clearest misfit is turned first, and then votes as turned. Most meshes must agree as they are: two that
    differ cannot say which is right, unless one is fixed.
    """
    voters = torch.linspace(0, len(meshes) - 1, min(len(meshes), MOST_VOTERS)).round().long()
    distances, free = _distances(meshes, voters), ~torch.tensor(fixed)
    needed = CLEAR + CLEAR_ALONE / (len(voters) - 1)
    state = torch.zeros(len(meshes), dtype=torch.long)
    while True:
        best, gains, backed = _vote(distances, voters, state)
        margins = (gains.amin(1) - needed).where(free & backed & (state == 0), 0)
        if margins.max() <= 0:
            break
        # Those that do not vote change nothing for the others, and so need not wait.
        chosen = (margins > 0).index_fill(0, voters, False)
        # Of two that are as clear as each other, the later gives way.
        chosen[len(meshes) - 1 - (100 * margins).ceil().flip(0).argmax()] = True
        state = best.where(chosen, state)
    camps = state.bincount(1 + 0.5 * ~free, minlength=2)
    agreed = bool(camps[0] > camps[1:].max())
    doubted = free & (state == 0) & (gains.mean(1) > DOUBTFUL)
    turns = state.where(~doubted, best).tolist()
    return [Misfit(i, TURNS[turn], agreed and not doubted[i]) for i, turn in enumerate(turns) if turn]


def _vote(distances: Tensor, voters: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the voters in their turns `state` (N,): each mesh's best turn (N,), its gains of both kinds (N, 2), and
    whether most voters back that turn (N,)."""
    distances = distances.gather(2, _RELATIVE[state[voters]].T.expand_as(distances))
    # The meshes most like it, however they lie, count most.
    meshes = torch.arange(len(state))
    others, overall = meshes[:, None] != voters, distances.mean(1)
    nearest = overall.amin(1).where(others, torch.inf)
    costs = (distances * (-nearest).softmax(1)[:, None, None]).sum(-1)
    means = costs.mean(1)
    best = (means <= means.amin(1, keepdim=True) + ALIKE).byte().argmax(1)
    after = overall[meshes, best].where(others, torch.inf)
    # Here all count alike, or one wrongly turned twin could turn a mesh that is right.
    each = (overall[:, 0] - after).where(others, 0)
    backed = ((each > ALIKE).sum(1) > MAJORITY * others.sum(1)) & (each.sum(1) > DOUBTFUL * others.sum(1))
    backed &= after.amin(1).exp() < UNLIKE
    return best, costs[..., 0] - costs[meshes, :, best], backed


def _distances(meshes: Sequence[Mesh], voters: Tensor) -> Tensor:
    """(N, 2, 24, V) log squared distances of both kinds, from each mesh in each turn to each voter."""
    grids = torch.stack([_grids(mesh) for mesh in meshes])
    cells = torch.cartesian_prod(*[torch.arange(CELLS) - (CELLS - 1) / 2] * 3)
    sources = ((cells @ TURNS + (CELLS - 1) / 2) @ torch.tensor([CELLS**2, CELLS, 1.0])).long()
    products = [torch.einsum("nkc,vkc->nkv", grids[..., source], grids[voters]) for source in sources]
    return (2.003 - 2 * torch.stack(products, 2)).log()  # the excess keeps twins from outvoting everything


def _grids(mesh: Mesh) -> Tensor:
    """(2, CELLS³) unit vectors: each cell's distance from the mesh's bulk, and how much surface is near it."""
    from scipy.ndimage import distance_transform_edt  # slow to import

    # Stretching half-way to a cube spends more cells on thin shapes, and still tells long from wide.
    half = mesh.bounds()[1]
    points = _surface_points(mesh) / (half * half.max()).sqrt().clamp(min=1e-3)
    surface = torch.zeros(CELLS, CELLS, CELLS)
    surface[((points + 1) * CELLS / 2).long().clamp(0, CELLS - 1).unbind(1)] = 1
    # Between surfaces along two axes is inside, even in a mesh with holes.
    between = [surface.cummax(axis)[0] * surface.flip(axis).cummax(axis)[0].flip(axis) for axis in range(3)]
    gaps = torch.from_numpy(np.float32(distance_transform_edt(torch.stack(between).sum(0).numpy() < 2)))
    grids = torch.stack([gaps, avg_pool3d(pad(surface, [1] * 6)[None], 3, 1)[0]]).flatten(1)
    return normalize(grids - grids.mean(1, keepdim=True))


def _surface_points(mesh: Mesh) -> Tensor:
    """(POINTS, 3), spread evenly by area."""
    a, b, c = mesh.vertices[mesh.faces].unbind(1)
    areas = torch.linalg.cross(b - a, c - a).norm(dim=1).double().cumsum(0)
    faces = torch.searchsorted(areas, (torch.arange(POINTS) + 0.5) / POINTS * areas[-1])
    along, across = Draws(0).uniform(0, 1, 2, POINTS, 1)
    return a[faces].lerp(b[faces].lerp(c[faces], across), along.sqrt())
