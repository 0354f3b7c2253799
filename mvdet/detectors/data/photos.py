"""Shots of real photos, read when they are asked for."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.detectors.data.shots import Shot
from mvdet.errors import MvdetError
from mvdet.geometry.boxes import box_area, box_size, intersection
from mvdet.io.photos import read_photo
from mvdet.io.records import Annotation, Photo, class_key
from mvdet.render.backdrops import Backdrops

WORKING_SIDE = 1024
"""Larger photos are scaled down to this."""
KEPT_IN_MEMORY = 400


class PhotoShots:
    def __init__(self, photos: Sequence[Photo], classes: Sequence[str]) -> None:
        self.photos, self.classes = photos, classes
        self._read = lru_cache(KEPT_IN_MEMORY)(self._shot)

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> Shot:
        return self._read(index)

    def _shot(self, index: int) -> Shot:
        photo = self.photos[index]
        picture = read_photo(photo.path)
        shrink = min(WORKING_SIDE / max(picture.shape[1:]), 1)
        size = [max(round(side * shrink), 1) for side in picture.shape[1:]]

        def outline(label: Annotation) -> Tensor | None:
            if label.mask is None:
                return None
            mask = torch.tensor(label.mask())
            if mask.shape != picture.shape[1:]:
                raise MvdetError(f"{photo.path}: an outline is of a picture of another size; label it as it is now")
            return interpolate(mask.byte()[None, None], size, mode="nearest-exact")[0, 0].bool()

        labels = own_labels(photo.annotations, self.classes)
        scaled = interpolate(picture[None], size, mode="bilinear", antialias=True)[0]
        return make_shot(scaled, labels, [outline(label) for label in labels], self.classes, shrink)


class BackgroundShots:
    """Photos of no object."""

    def __init__(self, backdrops: Backdrops) -> None:
        self.backdrops = backdrops

    def __len__(self) -> int:
        return len(self.backdrops.pictures)

    def __getitem__(self, index: int) -> Shot:
        picture, aspect = self.backdrops.pictures[index], float(self.backdrops.aspects[index])
        size = [max(round(picture.shape[-1] * min(share, 1)), 1) for share in (1 / aspect, aspect)]
        return make_shot(interpolate(picture[None], size, mode="bilinear", antialias=True)[0], [], [], [])


def own_labels(labels: Sequence[Annotation], classes: Sequence[str]) -> list[Annotation]:
    keys = set(map(class_key, classes))
    return [label for label in labels if class_key(label.category) in keys]


def make_shot(
    picture: Tensor,
    labels: Sequence[Annotation],
    masks: Sequence[Tensor | None],
    classes: Sequence[str],
    scale: float = 1,
) -> Shot:
    """From labels of `classes`, whose boxes `scale` takes to the picture (3, H, W), and their outlines (H, W)."""
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    height, width = picture.shape[1:]
    boxes = torch.tensor([label.bbox for label in labels], dtype=torch.float32).view(-1, 4) * scale
    boxes[:, 2:] += boxes[:, :2]
    boxes = intersection(boxes, torch.tensor([0.0, 0, width, height]))
    angles = [torch.nan if x is None else x for a in labels for x in (a.azimuth, a.elevation, a.roll)]
    ignored = torch.tensor([a.difficult or a.crowd for a in labels], dtype=torch.bool) | (box_size(boxes) < 2).any(1)
    slots = torch.full((height, width), -1, dtype=torch.int16)
    outlined = torch.zeros(height, width, dtype=torch.bool)
    # Where two overlap, the smaller is more likely in front; but an outline says more than an ignored box.
    for slot in box_area(boxes).argsort(descending=True, stable=True).tolist():
        mask = masks[slot]
        if mask is not None and mask.any():
            slots.masked_fill_(mask, slot)
            outlined |= mask
        else:
            left, top, right, bottom = boxes[slot].round().clamp(min=0).int().tolist()
            slots[top:bottom, left:right].masked_fill_(~(outlined[top:bottom, left:right] & ignored[slot]), slot)
    kinds = torch.tensor([numbers[class_key(label.category)] for label in labels], dtype=torch.long)
    return Shot(picture, boxes, kinds, torch.tensor(angles, dtype=torch.float32).view(-1, 3), ignored, slots)
