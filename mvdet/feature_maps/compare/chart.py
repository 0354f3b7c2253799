"""Make the atlas of a catalogue's exact parts."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d
from tqdm import tqdm

from mvdet.feature_maps.compare.atlas import MARGIN, PATCHES, SIDE, STEPS, Atlas, patch_keys
from mvdet.feature_maps.zoom import windows_round
from mvdet.features.base import Extractor
from mvdet.geometry.boxes import box_of_points, box_size
from mvdet.geometry.camera import intrinsics, project, transform
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.render.draws import Draws
from mvdet.render.imaging import degrade
from mvdet.render.scenes import SceneMaker
from mvdet.render.styling import random_lights

CHANNELS = 125
DISTANCE = 10.0
"""In radii."""
LEAST_COVER = 0.3
"""Of the share that the view's fullest patch has, so that wiry parts count."""


@torch.no_grad()
def chart(maker: SceneMaker, meshes: list[int], views: Tensor, extractor: Extractor, draws: Draws) -> Atlas:
    """Of the maker's `meshes`, from `views` (V, 3)."""
    views = views.to(maker.device)
    batches = views.split(8 if views.is_cpu else 256)
    rows = []
    for mesh in tqdm(meshes, "Charting parts", unit="part", disable=None):
        seen = [_patches(maker, mesh, some, extractor, draws) for some in batches]
        descriptors, pixels, points, covered = map(torch.cat, zip(*seen, strict=True))
        variances, axes = torch.linalg.eigh(descriptors[covered].T.cov())
        variances, axes = variances[-CHANNELS:].clamp(min=1e-12), axes[:, -CHANNELS:]
        means, whitening = descriptors[covered].mean(0), axes / (variances + 3 * variances.mean()).sqrt()
        keys = patch_keys(descriptors, pixels, means, whitening) * covered[..., None]
        rows.append((means, whitening, *((x.clamp(-1, 1) * STEPS).round().char() for x in (keys, points))))
    return Atlas(views, *map(torch.stack, zip(*rows, strict=True)))


def _patches(maker: SceneMaker, mesh: int, views: Tensor, extractor: Extractor, draws: Draws) -> tuple[Tensor, ...]:
    """The descriptors, pixels and points of each view's fullest patches, and which (V, P) are full enough."""
    rotation, position = view_to_rotation(views), views.new_tensor([0, 0, DISTANCE])
    wide = intrinsics(views.new_tensor(1000.0), views.new_zeros(2))
    windows = windows_round(box_of_points(project(transform(maker.hulls[mesh], rotation, position), wide)), MARGIN)
    zoom = SIDE / box_size(windows)
    camera = intrinsics(wide[0, 0] * zoom[:, 0], -windows[:, :2] * zoom)
    behind = maker.backdrops.sample(len(views), (SIDE, SIDE), draws)
    lights, index = random_lights(rotation[:, :, 1], behind, draws), torch.full((len(views),), mesh)
    shot = maker.render(index, rotation, position, camera, (SIDE, SIDE), lights, skip=("depth", "normals", "parts"))
    features = extractor.local(degrade(shot.over(behind.lerp(behind.new_tensor(0.45), 0.5)), 2.0, draws))
    if features.grid is None:
        raise ValueError("an atlas needs features on a grid")
    maps = adaptive_avg_pool2d(torch.cat([shot.mask[:, None].float(), shot.xyz], 1), features.grid).flatten(2).mT
    # Among patches that are mostly the part's, chance decides: those on its outline say the most about its pose.
    jitter = draws.uniform(0, 0.01, *maps.shape[:2]).to(maps.device)
    chosen = (maps[..., 0].clamp(max=0.6) + jitter).topk(min(PATCHES, maps.shape[1])).indices[..., None]
    descriptors, pixels, maps = (x.take_along_dim(chosen, 1) for x in (features.descriptors, features.positions, maps))
    cover, points = maps[..., 0], maps[..., 1:] / maps[..., :1].clamp(min=1e-6)
    return descriptors, pixels, points, cover >= LEAST_COVER * cover.amax(1, keepdim=True)
