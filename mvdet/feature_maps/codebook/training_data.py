"""What the codebooks are made from."""

from dataclasses import dataclass

import torch

from mvdet.feature_maps.background import BackgroundStatistics
from mvdet.features.base import Extractor
from mvdet.render.backdrops import Backdrops
from mvdet.render.catalogue import Catalogue


@dataclass(frozen=True)
class TrainingData:
    catalogue: Catalogue
    extractor: Extractor
    backdrops: Backdrops
    statistics: BackgroundStatistics | None
    """Stand in for real photos, where the backdrops are generated."""
    device: torch.device
    seed: int
    renderer: str = "auto"
