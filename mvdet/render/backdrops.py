"""What lies behind rendered objects: crops of photos, or generated clutter."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.errors import MvdetError
from mvdet.io.photos import find_photos, read_photo
from mvdet.io.skipping import skip
from mvdet.ops.crop import resize_crops
from mvdet.render.draws import Draws

STORED_SIDE = 512
MOST_PHOTOS = 1000
"""At the stored size these take 0.8 GB."""


class Backdrops:
    """Pictures (N, 3, S, S), uint8 and squeezed square, with the width over height (N,) that each had."""

    def __init__(self, pictures: Tensor, aspects: Tensor) -> None:
        self.pictures, self.aspects = pictures, aspects

    @classmethod
    def from_photos(cls, source: str | Path, seed: int = 0) -> "Backdrops":
        """The readable photos of a folder or glob; of more than `MOST_PHOTOS`, a draw by `seed`."""
        paths = find_photos(source)
        chosen = torch.randperm(len(paths), generator=Draws(seed).generator)[:MOST_PHOTOS].sort().values.tolist()
        pictures = torch.empty(len(chosen), 3, STORED_SIDE, STORED_SIDE, dtype=torch.uint8)
        aspects: list[float] = []
        for index in chosen:
            try:
                photo = read_photo(paths[index])
            except MvdetError as fault:
                if index == chosen[-1] and not aspects:
                    raise
                skip(fault)
                continue
            pictures[len(aspects)] = interpolate(photo[None], STORED_SIDE, mode="bilinear", antialias=True)[0]
            aspects.append(photo.shape[2] / photo.shape[1])
        return cls(pictures[: len(aspects)], torch.tensor(aspects))

    @classmethod
    def generated(cls, count: int = 128, seed: int = 0) -> "Backdrops":
        """Overlapping shaded slabs and discs of all sizes, which share photos' edge and scale statistics."""
        pictures = [_dead_leaves(min(16, count - start), Draws(seed, start)) for start in range(0, count, 16)]
        return cls(torch.cat(pictures), torch.ones(count))

    def to(self, device: torch.device) -> "Backdrops":
        return Backdrops(self.pictures.to(device), self.aspects)

    def sample(self, count: int, size: tuple[int, int], draws: Draws, zoom: float = 4.0) -> Tensor:
        """(count, 3, H, W) random crops, half of them mirrored, enlarged up to `zoom` times from the whole picture."""
        index = draws.integers(len(self.pictures), count)
        shape = size[1] / size[0] / self.aspects[index]
        span = torch.stack([shape.clamp(max=1), (1 / shape).clamp(max=1)], -1)
        span = span * zoom ** -(draws.uniform(0, 1, count, 1) ** 1.5)
        shift = (1 - span) * draws.uniform(-1, 1, count, 2)
        corners = (torch.cat([shift - span, shift + span], 1).add(1) * self.pictures.shape[-1] / 2).round().long()
        corners[:, :2].clamp_(max=self.pictures.shape[-1] - 1)
        corners[:, 2:].clamp_(min=corners[:, :2] + 1)
        return resize_crops(self.pictures, torch.column_stack([index, corners, draws.chance(0.5, count)]), size)


def _dead_leaves(count: int, draws: Draws, leaves: int = 48, side: int = 256) -> Tensor:
    steps = torch.linspace(-1, 1, side)
    x, y = steps[None, None, None, :], steps[None, None, :, None]
    tone = draws.uniform(0.3, 0.75, count, 1, 1, 1) + 0.07 * draws.normal(count, 3, 1, 1)
    picture = (tone + 0.3 * y * draws.normal(count, 1, 1, 1)).repeat(1, 1, 1, side)
    for leaf in range(leaves):
        cx, cy, turn, slope = draws.uniform(-1, 1, 4, count, 1, 1, 1)
        turn = turn**5 * 1.5  # mostly upright, as buildings and furniture are
        width, height = draws.log_uniform(0.1, 2, 2, count, 1, 1, 1) / (1 + leaf) ** 0.6
        u = (x - cx) * (turn.cos() / width) + (y - cy) * (turn.sin() / width)
        v = (y - cy) * (turn.cos() / height) - (x - cx) * (turn.sin() / height)
        distance = torch.hypot(u, v) if leaf % 3 == 0 else torch.maximum(u.abs_(), v.abs())
        radius = torch.minimum(width, height) * side / 2
        cover = distance.mul_(-radius).add_(radius + 0.5).clamp_(0, 1)
        colour = tone / 2 + draws.uniform(-0.3, 0.6, count, 1, 1, 1) + 0.08 * draws.normal(count, 3, 1, 1)
        picture.lerp_(v.mul_(0.1 * slope) + colour, cover)
    for cells in (4, 16, 64, 128):
        grain = interpolate(draws.normal(count, 1, cells, cells), side, mode="bilinear")
        picture = picture + grain * draws.uniform(0, 0.06, count, 1, 1, 1)
    return (picture.clamp(0, 1) * 255).byte()
