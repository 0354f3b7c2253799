"""Make the training pictures once, and keep their descriptors and targets."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d
from tqdm import tqdm

from mvdet.detectors.data.batch import Batch
from mvdet.detectors.data.mixture import BACKGROUNDS, Mixture
from mvdet.detectors.data.workload import choose_batch_size, set_job_compilation
from mvdet.detectors.dense.targets import COLUMNS, Targets, patch_targets
from mvdet.detectors.ranks import rank
from mvdet.errors import MvdetError
from mvdet.feature_maps.background import BackgroundStatistics
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.voting import VotingDetector
from mvdet.io.files import atomic_file
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.utils.device import copy_to_device

LEVELS = 20
"""Steps to a standard deviation in the stored bytes."""
BATCHES_TO_A_FILE = 16
MIN_MIXED_BATCH_COUNT = 16
"""A batch has one source, so the sources' proportions need this many batches."""
STANDARDISATION_SAMPLE_COUNT = 8
IMAGES_PER_STANDARDISATION_SAMPLE = 4


@dataclass(frozen=True)
class Harvest:
    descriptors: Tensor
    """(scenes, rows, columns, D) int8: standardised, times `LEVELS`"""
    targets: Tensor
    """(scenes, rows * columns, 14) float16, packed"""

    def select(self, scene_indices: Tensor) -> tuple[Tensor, Tensor]:
        """The descriptors and the targets of `scene_indices` (B,)."""
        return self.descriptors.index_select(0, scene_indices), self.targets.index_select(0, scene_indices)


class Harvester:
    """`statistics` stand in for real backgrounds, where the mixture has none."""

    def __init__(self, mixture: Mixture, detector: VotingDetector, statistics: BackgroundStatistics | None) -> None:
        extractor, voter = detector.extractor, detector.voter
        if not isinstance(voter, LearnedVoter):
            raise TypeError("only a learned voter is trained by descent")
        if extractor.stride is None:
            raise MvdetError(
                f"the vote network needs dense features, unlike {extractor.name}: "
                "use features=dino, or method=feature_maps with feature_maps.voter=codebook"
            )
        self.mixture, self.extractor, self.voter, self.stride = mixture, extractor, voter, extractor.stride
        self.statistics = None if BACKGROUNDS in mixture.sources else statistics

    @torch.no_grad()
    def fit_standardisation(self, scenes: SceneSettings) -> None:
        """The same on every rank."""
        draws = Draws(self.mixture.seed)
        scenes = self.on_grid(scenes)
        sample_counts = Counter(map(self.mixture.source_of, range(STANDARDISATION_SAMPLE_COUNT)))
        batch_size = choose_batch_size(scenes, self.mixture.device)
        grids = []
        with set_job_compilation(STANDARDISATION_SAMPLE_COUNT * IMAGES_PER_STANDARDISATION_SAMPLE, scenes):
            for source, sample_count in sample_counts.items():
                image_count = sample_count * IMAGES_PER_STANDARDISATION_SAMPLE
                for start in range(0, image_count, batch_size):
                    batch = self.mixture.make(source, min(batch_size, image_count - start), scenes, draws)
                    grids.append(self.describe(batch, draws)[0])
        descriptors = torch.cat(grids).flatten(0, 2)
        self.voter.mean.copy_(descriptors.mean(0))
        self.voter.deviation.copy_(descriptors.std(0).clamp(min=1e-6))

    @torch.no_grad()
    def __call__(self, count: int, scenes: SceneSettings, stream: int, cache: Path) -> Harvest:
        """Generate and encode `count` images of the random stream `stream`.

        On a CPU, chunks are saved in the directory `cache` and reused. On a GPU, regenerating them is faster.
        """
        scenes = self.on_grid(scenes)
        device = self.mixture.device
        rows = scenes.height // self.stride
        columns = scenes.width // self.stride
        harvest = Harvest(
            descriptors=torch.empty(count, rows, columns, self.extractor.dimensions, dtype=torch.int8, device=device),
            targets=torch.empty(count, rows * columns, sum(COLUMNS), dtype=torch.float16, device=device),
        )
        batch_size = choose_batch_size(scenes, device)
        min_batch_count = MIN_MIXED_BATCH_COUNT if len(self.mixture.shares) > 1 else 1
        batch_size = max(min(batch_size, count // min_batch_count), 1)
        chunk_size = batch_size * BATCHES_TO_A_FILE
        title = f"Making {scenes.width}×{scenes.height} pictures"
        with (
            tqdm(total=count, desc=title, unit="picture", disable=rank() > 0 or None) as progress,
            set_job_compilation(count, scenes),
        ):
            for first in range(0, count, chunk_size):
                path = cache / f"{rank()}-{stream}-{first}.safetensors"
                chunk = {name: tensor[first : first + chunk_size] for name, tensor in vars(harvest).items()}
                if device.type == "cpu" and path.is_file():
                    for name, values in safetensors.torch.load_file(path).items():
                        chunk[name].copy_(values)
                    progress.update(len(chunk["targets"]))
                    continue
                for start in range(first, min(first + chunk_size, count), batch_size):
                    self._fill_batch(harvest, start, batch_size, scenes, stream)
                    progress.update(min(batch_size, count - start))
                if device.type == "cpu":
                    with atomic_file(path) as partial:
                        partial.write_bytes(safetensors.torch.save({name: x.clone() for name, x in chunk.items()}))
        return harvest

    def _fill_batch(self, harvest: Harvest, start: int, batch_size: int, scenes: SceneSettings, stream: int) -> None:
        """Write up to `batch_size` rows of `harvest`, from row `start`."""
        row_count = min(batch_size, len(harvest.targets) - start)
        # On a GPU the last batch is full too: another shape would be compiled again.
        image_count = row_count if harvest.targets.is_cpu else batch_size
        batch = self.mixture.batch(start // batch_size, image_count, scenes, stream)
        descriptors, targets = self.describe(batch, self.mixture.draws(stream, start, 1))
        quantised = (self.voter.standardise(descriptors[:row_count]) * LEVELS).round_().clamp_(-127, 127)
        harvest.descriptors[start : start + row_count] = quantised
        harvest.targets[start : start + row_count] = targets[:row_count]

    def on_grid(self, scenes: SceneSettings) -> SceneSettings:
        height, width = (round(side / self.stride) * self.stride for side in (scenes.height, scenes.width))
        return replace(scenes, height=height, width=width)

    def describe(self, batch: Batch, draws: Draws) -> tuple[Tensor, Tensor]:
        """Descriptors (B, rows, columns, D), and packed targets."""
        features, targets = self.extractor(batch.images), patch_targets(batch, self.stride)
        grid = features.descriptors.unflatten(1, features.grid)
        if self.statistics is None:
            return grid, targets
        occupied = Targets.unpack(targets).presence.view(grid.shape[:3])
        # A photo's own background is worth more than a generated backdrop.
        return _with_real_background(grid, occupied, 6 if batch.scenes else 2, self.statistics, draws), targets


def _with_real_background(
    grid: Tensor, occupied: Tensor, eighths: int, statistics: BackgroundStatistics, draws: Draws
) -> Tensor:
    """Descriptors (B, rows, columns, D), with stretches of the empty patches drawn from photos' statistics."""
    count, rows, columns = occupied.shape
    cells = int(draws.uniform(2, 6))
    coarse_scores = copy_to_device(draws.normal(count, 8, cells, cells), grid.device)
    scores = interpolate(coarse_scores, (rows, columns), mode="bicubic")
    words = statistics.choose(count * 8, draws).view(count, 8)
    region = scores.argmax(1)
    drawn = statistics.sample(words.gather(1, region.flatten(1)).view_as(region), draws)
    free = max_pool2d(occupied[:, None], 3, 1, 1)[:, 0] == 0
    return torch.where((free & (region < eighths))[..., None], drawn, grid)
