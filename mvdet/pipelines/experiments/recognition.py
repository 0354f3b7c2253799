"""Section 6.4's task: k-fans learn from pasted objects, and tell pictures of other objects from backgrounds."""

from collections.abc import Sequence
from itertools import cycle, islice
from statistics import median

import torch
from torch import Tensor

from mvdet.detectors.kfan.detector import KfanDetector
from mvdet.detectors.kfan.edges import CELL, edge_labels, one_hot_labels
from mvdet.detectors.kfan.estimate import estimate_background, estimate_fan
from mvdet.detectors.windows.detector import BYTES_PER_LEVEL_PIXEL
from mvdet.detectors.windows.view_bins import ViewBins
from mvdet.errors import MvdetError
from mvdet.features.batching import get_batch_size
from mvdet.pipelines.experiments.cutouts import Cutout, paste
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.render.backdrops import Backdrops
from mvdet.render.draws import Draws

CPU_BATCH_SIZE = 4


class Recognition:
    """Half of the backgrounds are for training, and half for tests."""

    def __init__(self, settings: TrainSettings, device: torch.device) -> None:
        source, self.kfan, self.tests = settings.data.backgrounds, settings.kfan, settings.study.tests
        every = Backdrops.from_photos(source, settings.seed) if source else Backdrops.generated(seed=settings.seed)
        if len(every.pictures) < 2:
            raise MvdetError(f"{source}: this experiment needs two or more backgrounds; add some")
        self.training, self.testing = (Backdrops(every.pictures[n::2], every.aspects[n::2]).to(device) for n in (0, 1))
        self.middle = int(self.kfan.side) + 1 + self.kfan.radius + self.kfan.play
        self.size = ((2 * self.middle + 1) * CELL,) * 2
        self.draws = Draws(settings.seed, 1)
        self.negatives = one_hot_labels(self._labels(self.training, 128))

    def _labels(self, backdrops: Backdrops, cutouts: Sequence[Cutout] | int) -> Tensor:
        """The edges (N, 1, h, w) of the cutouts on backgrounds, or of that many backgrounds."""
        count = cutouts if isinstance(cutouts, int) else len(cutouts)
        pictures = backdrops.sample(count, self.size, self.draws)
        return _compute_edge_labels(pictures if isinstance(cutouts, int) else paste(cutouts, pictures))

    def _compute_example_labels(self, examples: Sequence[Sequence[Cutout]]) -> list[Tensor]:
        """The edge labels (N, 1, h, w) of each list of `examples`, on training backgrounds.

        The nth example of every list has the same background, so that the lists differ by their objects alone.
        """
        seed = int(self.draws.integers(2**31))
        labels: list[list[Tensor]] = [[] for _ in examples]
        for index in range(max(map(len, examples))):
            cutouts = {id(group[index]): group[index] for group in examples if index < len(group)}
            images = paste(list(cutouts.values()), self.training.sample(1, self.size, Draws(seed, index)))
            labels_by_id = dict(zip(cutouts, _compute_edge_labels(images), strict=True))
            for group, group_labels in zip(examples, labels, strict=True):
                if index < len(group):
                    group_labels.append(labels_by_id[id(group[index])])
        return [torch.stack(group_labels) for group_labels in labels]

    def trial(self, examples: Sequence[Sequence[Cutout]], tested: Sequence[Cutout]) -> tuple[Tensor, Tensor]:
        """Fits a fan to each of K lists of examples.

        Returns their largest responses (tests, K) in pictures of the `tested` objects, and in backgrounds.
        """
        aspects = self.negatives.new_tensor([median(cutout.aspect for cutout in group) for group in examples])
        shapes = self.kfan.side * torch.stack([aspects, 1 / aspects], 1).clamp(max=4).sqrt()
        bins = ViewBins(torch.zeros_like(aspects, dtype=torch.long), torch.zeros_like(aspects), shapes)
        detector = KfanDetector(["object"], bins, self.kfan).to(shapes.device)
        rows, columns = (slice(self.middle - reach, self.middle + reach + 1) for reach in detector.reach)
        estimate_background(detector, self.negatives)
        for bin_index, labels in enumerate(self._compute_example_labels(examples)):
            estimate_fan(detector, bin_index, one_hot_labels(labels[..., rows, columns]), aspects.new_ones(len(labels)))

        def compute_max_responses(cutouts: Sequence[Cutout] | int) -> Tensor:
            labels = self._labels(self.testing, cutouts)
            batch_size = get_batch_size(labels.device, detector.bytes_per_cell * labels[0].numel(), CPU_BATCH_SIZE)
            responses = [detector.respond(one_hot_labels(batch)).amax((2, 3)) for batch in labels.split(batch_size)]
            return torch.cat(responses).cpu()

        return compute_max_responses(list(islice(cycle(tested), self.tests))), compute_max_responses(self.tests)


def _compute_edge_labels(images: Tensor) -> Tensor:
    """The edge labels (N, 1, h, w) of `images` (N, 3, H, W) in 0..1."""
    batch_size = get_batch_size(images.device, BYTES_PER_LEVEL_PIXEL * images.shape[2:].numel(), CPU_BATCH_SIZE)
    return torch.cat([edge_labels(255 * batch) for batch in images.split(batch_size)])
