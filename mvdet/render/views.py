"""The viewpoints that a model is trained for."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.render.draws import Draws


@dataclass(frozen=True)
class ViewSettings:
    """Ranges as [lowest, highest], in degrees."""

    azimuth: list[float] = field(default_factory=lambda: [0.0, 360.0])
    elevation: list[float] = field(default_factory=lambda: [-45.0, 60.0])
    roll: list[float] = field(default_factory=lambda: [-25.0, 25.0])
    level: float = 0.55
    """The share of views that are near level, as most photos are. The rest cover the ranges evenly."""

    def __post_init__(self) -> None:
        for name, limit in (("azimuth", 360), ("elevation", 90), ("roll", 360)):
            ends = getattr(self, name)
            if len(ends) != 2 or not -limit <= ends[0] <= ends[1] <= limit:
                raise MvdetError(f"views.{name}={ends} is no range: give [lowest,highest], within ±{limit} degrees")


def sample_views(settings: ViewSettings, count: int, draws: Draws) -> Tensor:
    """(count, 3) viewpoints."""
    low, high = torch.tensor(settings.elevation, dtype=torch.float32).deg2rad().sin().tolist()
    even = torch.stack([draws.uniform(low, high, count).asin().rad2deg(), draws.uniform(0, 1, count)], -1)
    even[:, 1] = settings.roll[0] + even[:, 1] * (settings.roll[1] - settings.roll[0])
    level = torch.tensor([8.0, 0.0]) + torch.tensor([14.0, 4.0]) * draws.normal(count, 2)
    lowest, highest = torch.tensor([settings.elevation, settings.roll]).T
    use_level = draws.chance(settings.level, count, 2) & (level >= lowest) & (level <= highest)
    azimuth = draws.uniform(settings.azimuth[0], settings.azimuth[1], count, 1) % 360
    return torch.cat([azimuth, torch.where(use_level, level, even)], -1)


def spread_views(settings: ViewSettings, in_all: int, fewest: int) -> Tensor:
    """(V, 3) that fill the ranges as evenly and as densely as `in_all` would fill all rotations."""
    low, high = torch.tensor([settings.azimuth, settings.elevation, settings.roll], dtype=torch.float64).T
    low[1], high[1] = low[1].deg2rad().sin(), high[1].deg2rad().sin()
    share = float(((high - low) / torch.tensor([360, 2, 360])).clamp(max=1).prod())
    # Powers of the root of x⁴ = x + 1, which does for three dimensions what the golden ratio does for one.
    steps = 1.2207440846057596 ** -torch.arange(1, 4, dtype=torch.float64)
    views = low.lerp(high, (torch.arange(max(round(in_all * share), fewest))[:, None] * steps + 0.5).frac())
    views[:, 1] = views[:, 1].asin().rad2deg()
    return views.float()
