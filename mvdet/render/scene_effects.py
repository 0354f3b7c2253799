"""Image-space effects of a batch of scenes: plain backgrounds, ground shadows, occluders and borders.

Their parameters are sampled on the host. The number of tensor ops does not depend on the batch.
"""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from mvdet.geometry.boxes import box_centre, box_of_points, box_size
from mvdet.geometry.camera import project, transform, unproject
from mvdet.render.draws import Draws
from mvdet.render.layout import GROUP, Layout, SceneSettings
from mvdet.utils.device import copy_to_device

SKY_COLOUR = (0.75, 0.82, 0.92)
SKY_WEIGHT = 0.6
PLAIN_WEIGHT = 0.95
SHADOW_GRID_SIZE = 60
SHADOW_SOFTNESS_RANGE = (0.08, 0.3)
SHADOW_STRENGTH_RANGE = (-0.4, 1.0)
"""A negative draw means no shadow."""
MAX_SHADOW_STRENGTH = 0.85
MIN_GRID_STRIDE = 4
BLOB_LOG_ASPECT_RANGE = (-0.9, 0.9)
BLOB_RADIUS_RANGE = (0.15, 0.35)
SLAB_RADIUS_RANGE = (0.7, 1.2)
"""Radii are fractions of the occluded object's box."""
OUTLINE_NOISE_SIZE = 8
OUTLINE_NOISE_STD = 0.2
OUTLINE_SHARPNESS = 12
BORDER_SIDE_PROBABILITIES = (0.4, 0.6, 0.4, 0.6)
BORDER_INSET_RANGE = (0.03, 0.25)


def smooth_backgrounds(images: Tensor, probability: float, rng: Draws) -> Tensor:
    """Fade each of `images` (B, 3, H, W), with `probability` and in place, to a vertical gradient like a sky's."""
    weights = copy_to_device(PLAIN_WEIGHT * rng.chance(probability, len(images), 1, 1, 1), images.device)
    sky = copy_to_device(torch.tensor(SKY_COLOUR)[:, None, None], images.device)
    tones = adaptive_avg_pool2d(images[..., ::MIN_GRID_STRIDE, ::MIN_GRID_STRIDE].mean(3, keepdim=True), (2, 1))
    gradient = interpolate(tones.lerp(sky, SKY_WEIGHT), (images.shape[2], 1), mode="bilinear")
    return images.mul_(1 - weights).add_(gradient * weights)


def compute_ground_light(layout: Layout, half_extents: Tensor, size: tuple[int, int], rng: Draws) -> Tensor:
    """The fraction (B, 1, H, W) of light that reaches the background: most objects cast a soft shadow on the ground.

    Args:
        layout: The scenes, on the device.
        half_extents: (B, S, 3) of each instance's stretched bounding box.
        size: The height and width, in pixels.
        rng: The random stream.
    """
    scene_count = len(half_extents)
    device = half_extents.device
    x, y = torch.broadcast_tensors(*_build_grid(size, max(MIN_GRID_STRIDE, min(size) // SHADOW_GRID_SIZE), device))
    rays = layout.rotation.mT @ unproject(torch.stack([x, y], -1).flatten(0, 1), layout.camera).mT[:, None]
    eye = -layout.rotation.mT @ layout.translation[..., None]
    half_extents = half_extents[..., None]
    distance = (-half_extents[:, :, 1] - eye[:, :, 1]) / rays[:, :, 1].clamp(max=-1e-4)
    ground = (eye[:, :, ::2] + distance[:, :, None] * rays[:, :, ::2]) / half_extents[:, :, ::2].clamp(min=1e-3)
    softness = copy_to_device(rng.uniform(*SHADOW_SOFTNESS_RANGE, scene_count, 1, 1), device)
    strength = rng.uniform(*SHADOW_STRENGTH_RANGE, scene_count, 1, 1).clamp(0, MAX_SHADOW_STRENGTH)
    shadow = ((1 - ground.square().square().sum(2).sqrt().sqrt()) / softness).sigmoid()
    shadow = shadow * (layout.present[..., None] & (distance > 0)) * copy_to_device(strength, device)
    return interpolate(1 - shadow.amax(1).view(scene_count, 1, *x.shape), size, mode="bilinear")


def sample_occluders(
    layout: Layout, hulls: Tensor, settings: SceneSettings, rng: Draws, device: torch.device
) -> Tensor:
    """The opacity (B, 1, H, W) of occluders over each group's primary instance: blobs, and slabs over truncated sides.

    Args:
        layout: The scenes, on the host.
        hulls: (M, P, 3) the extreme points of each mesh, on the host.
        settings: The image size and the probability of a blob.
        rng: The random stream.
        device: Of the result.
    """
    rotation = layout.rotation[:, ::GROUP]
    corners = transform(hulls[layout.meshes[:, ::GROUP]], rotation, layout.translation[:, ::GROUP])
    boxes = box_of_points(project(corners, layout.camera[:, None]))
    shape = boxes.shape[:2]
    extent = box_size(boxes)
    aspect = (rng.uniform(*BLOB_LOG_ASPECT_RANGE, *shape, 1) * torch.tensor([1, -1])).exp()
    blob_centres = box_centre(boxes) + extent * rng.uniform(-0.5, 0.5, *shape, 2)
    blob_radii = extent * rng.uniform(*BLOB_RADIUS_RANGE, *shape, 1) * aspect
    is_truncated = layout.shown.isfinite()
    slab_radii = extent * rng.uniform(*SLAB_RADIUS_RANGE, *shape, 2)
    beyond = (layout.shown + torch.cat([-slab_radii, slab_radii], -1)).where(is_truncated, 0)
    is_axis_truncated = is_truncated[..., :2] | is_truncated[..., 2:]
    slab_centres = (beyond[..., :2] + beyond[..., 2:]).where(is_axis_truncated, box_centre(boxes))
    is_used = torch.cat([rng.chance(settings.occluders, *shape), is_truncated.any(-1)], 1)
    centres = torch.cat([blob_centres, slab_centres], 1).where(is_used[..., None], torch.inf)
    shapes = torch.cat([centres, torch.cat([blob_radii, slab_radii], 1)], -1)
    centre_x, centre_y, radius_x, radius_y = copy_to_device(shapes, device)[..., None, None].unbind(2)

    size = settings.height, settings.width
    x, y = _build_grid(size, MIN_GRID_STRIDE, device)
    distance = ((x - centre_x) / radius_x).square().square() + ((y - centre_y) / radius_y).square().square()
    interior = (1 - distance.amin(1, keepdim=True)).clamp(min=-1)
    noise = OUTLINE_NOISE_STD * rng.normal(len(interior), 1, OUTLINE_NOISE_SIZE, OUTLINE_NOISE_SIZE)
    noise = interpolate(copy_to_device(noise, device), interior.shape[-2:], mode="bilinear")
    opacity = (interior + noise * (interior > -1)) * OUTLINE_SHARPNESS + 0.5
    return interpolate(opacity, size, mode="bilinear").clamp_(0, 1)


def sample_borders(layout: Layout, settings: SceneSettings, rng: Draws, device: torch.device) -> Tensor:
    """(B, 1, H, W) True outside a simulated photo, whose edge may follow the first primary instance's truncation.

    `layout` is on the host, and the result on `device`.
    """
    truncation = layout.shown[:, 0]
    scene_count = len(truncation)
    has_side = rng.uniform(0, 1, scene_count, 4) < torch.tensor(BORDER_SIDE_PROBABILITIES)
    inset = rng.uniform(*BORDER_INSET_RANGE, scene_count, 4) * (has_side & rng.chance(settings.borders, scene_count, 1))
    window = torch.cat([inset[:, :2], 1 - inset[:, 2:]], -1) * torch.tensor([settings.width, settings.height] * 2)
    follows_truncation = rng.chance(2 * settings.borders, scene_count, 1) & truncation.isfinite()
    window = copy_to_device(truncation.where(follows_truncation, window), device)
    left, top, right, bottom = window.T[..., None, None, None]
    x, y = _build_grid((settings.height, settings.width), 1, device)
    return ((x < left) | (x > right)) | ((y < top) | (y > bottom))


def _build_grid(size: tuple[int, int], stride: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """x (W / stride,) and y (H / stride, 1) of the centres of a grid's cells, in pixels."""
    counts = [max(length // stride, 1) for length in size]
    y, x = ((torch.arange(n, device=device) + 0.5) * (length / n) for n, length in zip(counts, size, strict=True))
    return x, y[:, None]
