"""Shots cropped, scaled and augmented into a batch, as scenes of the same settings would frame their objects."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from kornia.enhance import adjust_hue
from torch import Tensor
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence

from mvdet.detectors.data.batch import LEAST_VISIBLE, Batch
from mvdet.detectors.data.shots import Shot
from mvdet.geometry.boxes import box_area, box_centre, box_of_mask, box_size, intersection
from mvdet.geometry.viewpoint import mirror_view
from mvdet.render.draws import Draws
from mvdet.render.imaging import degrade
from mvdet.render.layout import BORDER_GREY, SceneSettings
from mvdet.utils.device import copy_to_device

STRETCH = 1.2
"""The most by which a photo's proportions change."""
MOST_ZOOM = 8.0
LEAST_SIDE = 8
MAX_WIDE_ZOOM = 2.5
CLOSE_UP_SIZE_RANGE = (0.55, 0.95)
CLOSE_UP_CENTRE_STD = 0.06
MAX_HUE_SHIFT = 3.0
"""Radians."""
PADDING_SLOT = -2


def frame_shots(
    shots: Sequence[Shot],
    leads: Sequence[int | None],
    settings: SceneSettings,
    draws: Draws,
    device: torch.device,
    mirror_probability: float = 0,
) -> Batch:
    """Crop and augment `shots`, which are on the CPU, into a batch on `device`.

    Image i is framed around object `leads[i]` of its shot, or anywhere for None.
    """
    source_sizes = torch.tensor([shot.picture.shape[:0:-1] for shot in shots], dtype=torch.float32)
    boxes = _pad_rows([shot.boxes for shot in shots], 0)
    lead_indices = torch.tensor([-1 if lead is None else lead for lead in leads])
    lead_boxes = boxes[torch.arange(len(shots)), lead_indices]
    windows = _sample_windows(source_sizes, lead_boxes, lead_indices >= 0, settings, draws)
    output_size = torch.tensor([settings.width, settings.height], dtype=torch.float32)
    sources, destinations = _snap_windows(windows, source_sizes, output_size)
    images, slots = _resize_crops(shots, sources, destinations, settings, device)

    scales = (box_size(destinations) / box_size(sources)).repeat(1, 2)
    boxes = (boxes - sources[:, None, :2].repeat(1, 1, 2)) * scales[:, None] + destinations[:, None, :2].repeat(1, 1, 2)
    clipped = intersection(boxes, torch.cat([torch.zeros(2), output_size]))
    is_truncated = box_area(clipped) < LEAST_VISIBLE / 2 * box_area(boxes)
    is_small = box_size(clipped).amax(-1) < LEAST_SIDE
    ignored = _pad_rows([shot.ignored for shot in shots], 1) | is_truncated | is_small

    images = _shift_hues(degrade(images, settings.blur, draws), settings.repaint / 2, draws)
    batch = Batch(
        images=images.masked_fill((slots == PADDING_SLOT)[:, None], BORDER_GREY),
        slots=slots.clamp(min=-1),
        labels=copy_to_device(_pad_rows([shot.labels for shot in shots], -1), device),
        boxes=copy_to_device(clipped, device),
        views=copy_to_device(_pad_rows([shot.views for shot in shots], torch.nan), device),
        ignored=copy_to_device(ignored, device),
    )
    _mirror_in_place(batch, _sample_rows(mirror_probability, len(shots), draws, device))
    return _tightened(_occluded(batch, settings.occluders, draws))


def _pad_rows(rows: Sequence[Tensor], padding: float) -> Tensor:
    """Stack tensors (N_i, ...) as (B, S, ...), where S is the largest N_i, and at least 1."""
    return pad_sequence([*rows, rows[0].new_zeros(1, *rows[0].shape[1:])], True, padding)[:-1]


def _sample_rows(probability: float, row_count: int, draws: Draws, device: torch.device) -> Tensor:
    """Indices below `row_count`, each included with `probability`."""
    return copy_to_device(draws.chance(probability, row_count).nonzero()[:, 0], device)


def _sample_windows(
    source_sizes: Tensor, lead_boxes: Tensor, has_lead: Tensor, settings: SceneSettings, draws: Draws
) -> Tensor:
    """The box (B, 4) that each output image shows of its source. It may extend beyond the source's edges.

    Args:
        source_sizes: (B, 2) width and height.
        lead_boxes: (B, 4) the object to frame, where `has_lead` (B,) is true.
    """
    count = len(source_sizes)
    output_size = torch.tensor([settings.width, settings.height])
    stretch = STRETCH ** (draws.uniform(-0.5, 0.5, count, 1) * torch.tensor([1, -1]))
    fit_scale = (output_size / source_sizes).amin(1, keepdim=True)

    zoom = draws.log_uniform(1, MOST_ZOOM if settings.close_ups else MAX_WIDE_ZOOM, count, 1)
    random_extent = output_size / (fit_scale * zoom * stretch)
    random_corner = (source_sizes - random_extent) * draws.uniform(-0.1, 1.1, count, 2)

    is_close_up = draws.chance(settings.close_ups, count, 1)
    wide_size = draws.log_uniform(settings.object_size[0], settings.object_size[1], count, 1)
    object_size = draws.uniform(*CLOSE_UP_SIZE_RANGE, count, 1).where(is_close_up, wide_size)
    close_up_centre = 0.5 + CLOSE_UP_CENTRE_STD * draws.normal(count, 2)
    object_centre = close_up_centre.where(is_close_up, draws.uniform(0.1, 0.9, count, 2))
    scale = object_size * output_size.min() / box_size(lead_boxes).amax(1, keepdim=True)
    # A source that is shrunk far below the output size would leave mostly padding.
    lead_extent = output_size / (scale.maximum(fit_scale / 2).clamp(max=MOST_ZOOM) * stretch)
    lead_corner = box_centre(lead_boxes) - object_centre * lead_extent

    corner = lead_corner.where(has_lead[:, None], random_corner)
    return torch.cat([corner, corner + lead_extent.where(has_lead[:, None], random_extent)], 1)


def _snap_windows(windows: Tensor, source_sizes: Tensor, output_size: Tensor) -> tuple[Tensor, Tensor]:
    """The whole source pixels (B, 4) under `windows` (B, 4), and their boxes (B, 4) in the output. None is empty."""
    scales = output_size / box_size(windows)
    low = windows[:, :2].floor().clamp(min=0).minimum(source_sizes - 1)
    high = windows[:, 2:].ceil().minimum(source_sizes).maximum(low + 1)
    extent = ((high - low) * scales).round().clamp(min=1)
    corner = ((low - windows[:, :2]) * scales).round().minimum(output_size - 1).maximum(1 - extent)
    return torch.cat([low, high], 1), torch.cat([corner, corner + extent], 1)


def _resize_crops(
    shots: Sequence[Shot], sources: Tensor, destinations: Tensor, settings: SceneSettings, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Resize the box `sources[i]` of each shot into the box `destinations[i]` of an output image.

    Returns images (B, 3, H, W) in 0..1, and slots (B, H, W) that are `PADDING_SLOT` beyond the shots' edges.
    """
    images = torch.full((len(shots), 3, settings.height, settings.width), 255 * BORDER_GREY, device=device)
    slots = torch.full((len(shots), 1, settings.height, settings.width), PADDING_SLOT, device=device)
    # Every source has its own size, and antialiased resizing takes one size at a time.
    for row, (shot, source, destination) in enumerate(
        zip(shots, sources.int().tolist(), destinations.int().tolist(), strict=True)
    ):
        left, top, right, bottom = destination
        crop = ..., slice(source[1], source[3]), slice(source[0], source[2])
        inside = 0, ..., slice(max(-top, 0), settings.height - top), slice(max(-left, 0), settings.width - left)
        output = row, ..., slice(max(top, 0), bottom), slice(max(left, 0), right)
        size = bottom - top, right - left
        image = copy_to_device(shot.picture[None][crop], device).float()
        images[output] = interpolate(image, size, mode="bilinear", antialias=True)[inside]
        slot_map = copy_to_device(shot.slots[None, None][crop], device).float()
        slots[output] = interpolate(slot_map, size, mode="nearest-exact")[inside]
    return images.div_(255), slots[:, 0]


def _shift_hues(images: Tensor, probability: float, draws: Draws) -> Tensor:
    rows = _sample_rows(probability, len(images), draws, images.device)
    if len(rows):
        shifts = copy_to_device(draws.uniform(-MAX_HUE_SHIFT, MAX_HUE_SHIFT, len(rows)), images.device)
        images[rows] = adjust_hue(images[rows], shifts)
    return images


def _mirror_in_place(batch: Batch, rows: Tensor) -> None:
    """Flip the images `rows` (N,) horizontally, with their annotations."""
    width = batch.images.shape[-1]
    left, top, right, bottom = batch.boxes[rows].unbind(-1)
    batch.images[rows] = batch.images[rows].flip(-1)
    batch.slots[rows] = batch.slots[rows].flip(-1)
    batch.boxes[rows] = torch.stack([width - right, top, width - left, bottom], -1)
    batch.views[rows] = mirror_view(batch.views[rows])


def _occluded(batch: Batch, chance: float, draws: Draws) -> Batch:
    """Patches of the next picture's background, upside down, laid over some of the pictures."""
    count, _, height, width = batch.images.shape
    field = draws.normal(count, 1, 5, 5) - 1 - 9 * ~draws.chance(chance, count, 1, 1, 1)
    cover = interpolate(copy_to_device(field, batch.images.device), (height, width), mode="bicubic") > 0
    cover &= batch.slots.roll(1, 0).flip(-2)[:, None] < 0
    images = batch.images.roll(1, 0).flip(-2).where(cover, batch.images)
    return replace(batch, images=images, slots=batch.slots.masked_fill(cover[:, 0], -1))


def _tightened(batch: Batch) -> Batch:
    """Boxes of what is left after cropping and occlusion. An outline that is only a little smaller changes nothing."""
    numbers = torch.arange(batch.labels.shape[1], device=batch.slots.device)
    shown = box_of_mask(batch.slots[:, None] == numbers[:, None, None])
    insets = torch.cat([shown[..., :2] - batch.boxes[..., :2], batch.boxes[..., 2:] - shown[..., 2:]], -1)
    far_inside = insets > 0.2 * box_size(batch.boxes).repeat(1, 1, 2)
    boxes = shown.where(far_inside, batch.boxes)
    return replace(batch, boxes=boxes, labels=batch.labels.where((box_area(shown) > 0) & (box_area(boxes) > 0), -1))
