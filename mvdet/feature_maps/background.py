"""What real photos look like to an extractor: sampled from photos, or from statistics fitted to them."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from mvdet.errors import MvdetError
from mvdet.features.base import Extractor
from mvdet.features.build import FeatureSettings
from mvdet.geometry.clustering import kmeans
from mvdet.io.model_folder import load_model, save_model
from mvdet.render.backdrops import Backdrops
from mvdet.render.draws import Draws
from mvdet.utils.device import copy_to_device

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("statistics")
METHOD = "background_statistics"
CROP = 224


@torch.no_grad()
def background_descriptors(extractor: Extractor, backdrops: Backdrops, count: int, draws: Draws) -> Tensor:
    """Up to `count` shuffled descriptors (N, D) from random crops."""
    found = []
    with tqdm(total=count, desc="Sampling backgrounds", unit="feature", disable=None) as progress:
        for _ in range(max(count // 200, 1)):
            features = extractor(backdrops.sample(8, (CROP, CROP), draws))
            found.append(features.descriptors[features.valid])
            progress.update(len(found[-1]))
            if sum(map(len, found)) >= count:
                break
    descriptors = torch.cat(found)
    return descriptors[torch.randperm(len(descriptors), generator=draws.generator)[:count]]


@dataclass(frozen=True)
class BackgroundStatistics:
    """A mixture of K round Gaussians over descriptors."""

    words: Tensor
    """(K, D)"""
    spreads: Tensor
    """(K,) the standard deviation of each channel"""
    shares: Tensor
    """(K,)"""

    @classmethod
    def fit(cls, descriptors: Tensor, words: int, draws: Draws) -> "BackgroundStatistics":
        centres, assignment = kmeans(descriptors, words, generator=draws.generator)
        counts = assignment.bincount(minlength=len(centres)).clamp(min=1)
        misses = (descriptors - centres[assignment]).square().mean(1)
        return cls(centres, (assignment.bincount(misses, len(centres)) / counts).sqrt().float(), counts / counts.sum())

    def choose(self, count: int, draws: Draws) -> Tensor:
        """(count,) word indices, sampled by `shares`, on the device of the statistics."""
        quantiles = copy_to_device(draws.uniform(0, 1, count), self.shares.device)
        cumulative = self.shares.cumsum(0)
        return torch.searchsorted(cumulative[:-1], quantiles * cumulative[-1], right=True)

    def sample(self, words: Tensor, draws: Draws) -> Tensor:
        """A descriptor (..., D) for each of `words` (...). The noise is large, so their device generates it."""
        means = self.words[words]
        generator = torch.Generator(means.device).manual_seed(int(draws.integers(2**31)))
        return means + torch.randn(means.shape, generator=generator, device=means.device) * self.spreads[words, None]

    def save(self, folder: Path, features: FeatureSettings) -> None:
        # Bytes are precise enough, and keep the shipped files small.
        step = self.words.abs().amax(0).clamp(min=1e-9) / 127
        tensors = {
            "words": (self.words / step).round().char(),
            "step": step,
            "spreads": self.spreads,
            "shares": self.shares,
        }
        save_model(folder, METHOD, {"features": asdict(features)}, tensors, {})


def load_statistics(folder: str | None, features: FeatureSettings, device: torch.device) -> BackgroundStatistics | None:
    """The statistics in `folder`, else those shipped for these features, else None."""
    shipped = SHIPPED / features.name
    saved = load_model(folder or shipped) if folder or shipped.is_dir() else None
    if saved is None or saved.method != METHOD or not _suits(saved.description["features"], features):
        if folder:
            raise MvdetError(f"{folder}: holds no statistics of these features; make them with `mvdet backgrounds`")
        log.warning(
            "No background statistics suit these features: expect false alarms on real photos, or give data.backgrounds"
        )
        return None
    tensors = {name: values.to(device) for name, values in saved.tensors.items()}
    return BackgroundStatistics(tensors["words"] * tensors["step"], tensors["spreads"], tensors["shares"])


def _suits(fitted: dict, features: FeatureSettings) -> bool:
    """Options such as a threshold leave the descriptors' space as it is; another backbone does not."""
    return fitted["name"] == features.name and fitted["options"].get("backbone") == features.options.get("backbone")
