"""The generic phase: how the outlines of 18 oriented boxes change from view to view (sections 3.2.1 and 4.1)."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.errors import MvdetError
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.homography import compose, decompose, invert, mean_and_deviation
from mvdet.io.files import atomic_file
from mvdet.potemkin.bins import upright_rotation
from mvdet.potemkin.shapes import Shapes, observe_transforms
from mvdet.render.bank import MeshBank
from mvdet.render.renderer import render
from mvdet.render.shapes.solids import box_mesh

SIZES = {"flat": (1.0, 1.0, 0.1), "stick": (0.1, 1.0, 0.1), "cube": (1.0, 1.0, 1.0)}
PRIMITIVES = (
    *((kind, azimuth, tilt) for kind in ("flat", "stick") for azimuth in (0, 90) for tilt in (0, 45, 90, 135)),
    ("cube", 0, 0),
    ("cube", 45, 0),
)
"""Kind, azimuth and elevation. The first, an upright flat block that faces the front, is the basic model's."""
INSTANCES = 30
VIEW_SPREAD = 4.0
"""How far, in degrees, an instance's views stray from the bins' centres."""
_RECIPE = 2
"""Part of the cache's key: raise it when the transforms would change."""
_SIDE = 48
_DISTANCE = 100.0


@dataclass(frozen=True)
class GenericTransforms:
    """The paper's U, as parameters of eq. 1; the identity for pairs of bins that were not asked for."""

    mean: Tensor
    """(K, K, 18, 6)"""
    deviation: Tensor
    """(K, K, 18, 6)"""


def primitive_boxes() -> Tensor:
    """Each primitive's axes (18, 3, 3) in the object frame, as columns that are as long as its sides."""
    angles = torch.tensor([(azimuth, tilt, 0.0) for _, azimuth, tilt in PRIMITIVES])
    sides = torch.tensor([SIZES[kind] for kind, _, _ in PRIMITIVES]) * torch.tensor([1, -1, -1])
    return upright_rotation(angles).mT * sides[:, None]


def generic_transforms(bins: Tensor, pairs: Tensor, cache: str | None = None) -> GenericTransforms:
    """For the ordered pairs (K, K), a symmetric table of flags, of bins (K, 3). `cache` is a folder."""
    key = hashlib.sha256(repr((_RECIPE, bins.tolist(), pairs.tolist())).encode()).hexdigest()[:24]
    path = Path(cache, f"primitives-{key}.safetensors").expanduser() if cache else None
    if path:
        with suppress(OSError, safetensors.SafetensorError):
            return GenericTransforms(**safetensors.torch.load_file(path, str(bins.device)))
    learnt = _learn(bins, pairs)
    if path:
        # A cache that cannot be written costs only time.
        with suppress(MvdetError), atomic_file(path) as partial:
            partial.write_bytes(safetensors.torch.save(vars(learnt)))
    return learnt


def _learn(bins: Tensor, pairs: Tensor) -> GenericTransforms:
    generator = torch.Generator().manual_seed(0)
    variations = 0.8 + 0.4 * torch.rand(len(PRIMITIVES), INSTANCES, 1, 3, generator=generator)
    # A stick's turn about its own length is no part of its orientation.
    sticks = torch.tensor([kind == "stick" for kind, _, _ in PRIMITIVES])[:, None]
    spins = upright_rotation(pad((sticks * torch.linspace(0, 90, INSTANCES))[..., None], (0, 2))) * torch.tensor(
        [[1], [-1], [-1]]
    )
    boxes = (primitive_boxes()[:, None] @ spins * variations).flatten(0, 1).to(bins)
    strays = (2 * torch.rand(len(bins), len(boxes), 2, generator=generator) - 1) * VIEW_SPREAD
    poses = upright_rotation(bins[:, None] + pad(strays, (0, 1)).to(bins)) @ boxes
    shapes = [_outlines(pose) for pose in poses]
    mean, deviation = (bins.new_zeros(len(bins), len(bins), len(PRIMITIVES), 6) for _ in range(2))
    for first, second in pairs.triu(1).nonzero().tolist():
        # The matching starts from the box's own motion, without which a turned square could be matched four ways.
        start = poses[second, :, :2] @ poses[first, :, :2].mT @ invert(poses[first, :, :2] @ poses[first, :, :2].mT)
        forward = observe_transforms(shapes[first], shapes[second], start).unflatten(0, (-1, INSTANCES))
        mean[first, second], deviation[first, second] = mean_and_deviation(forward)
        mean[second, first], deviation[second, first] = mean_and_deviation(decompose(invert(compose(forward))))
    return GenericTransforms(mean, deviation)


def _outlines(poses: Tensor) -> Shapes:
    """Of unit cubes under linear maps (B, 3, 3) to the camera's frame."""
    bank = MeshBank.pack([box_mesh((1, 1, 1))]).to(poses.device)
    camera = intrinsics(poses.new_tensor([_DISTANCE * _SIDE / 2.1]), poses.new_full((1, 2), _SIDE / 2))
    index = torch.zeros(len(poses), dtype=torch.long, device=poses.device)
    shot = render(bank, index, poses, poses.new_tensor([[0, 0, _DISTANCE]]), camera, (_SIDE, _SIDE))
    return Shapes.of(shot.alpha[:, 0], poses.new_ones(len(poses), 2))
