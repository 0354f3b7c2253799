"""Training in rounds: an epoch gathers windows from every picture, and the method then solves for its bins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.detectors.data.mixture import BACKGROUNDS, Loader, Mixture
from mvdet.detectors.data.shots import Shot
from mvdet.detectors.fitting import DetectorFit, Run
from mvdet.detectors.ranks import from_all_ranks, world_size
from mvdet.detectors.windows.calibration import calibrate
from mvdet.detectors.windows.detector import WindowDetector
from mvdet.detectors.windows.examples import Windows, extract_positive_windows, mine_hard_negatives
from mvdet.detectors.windows.view_bins import ViewBins, lay_out_bins
from mvdet.errors import MvdetError
from mvdet.features.batching import get_batch_size
from mvdet.geometry.boxes import box_size
from mvdet.render.draws import Draws
from mvdet.utils.device import copy_to_device

SOURCES = ("real", "virtual", "cad")
SURVEYED = 400
"""The most pictures of a source whose boxes shape the bins."""
ALARMS = 8
"""The most false alarms of a bin in one picture."""
FOLDS = 3
CHECKSUM_STRIDE = 16
"""An image's fold is a checksum of the pixels on a grid of this stride."""
BYTES_PER_SHOT = 256 << 20
"""Sets the number of images in a training step. `WindowDetector.split_batch` divides them further where necessary."""


@dataclass(frozen=True)
class BatchedLoader:
    """The items of `loader`, in lists of `batch_size`."""

    loader: Loader
    batch_size: int

    def __len__(self) -> int:
        return -(-len(self.loader) // self.batch_size)

    def __iter__(self) -> Iterator[list[tuple[str, Shot]]]:
        return map(list, batched(self.loader, self.batch_size))


@dataclass(frozen=True)
class Samples:
    """N windows of one bin."""

    values: Tensor
    """(N, ...) what the method keeps of each"""
    responses: Tensor
    """(N,) when it was found"""
    sources: Tensor
    """(N,) indices into `SOURCES` for objects, and -1 for false alarms"""
    folds: Tensor
    """(N,) in 0..FOLDS - 1, the same for all windows of a picture"""

    @classmethod
    def join(cls, groups: Sequence["Samples"]) -> "Samples":
        return cls(*map(torch.cat, zip(*(vars(group).values() for group in groups), strict=True)))

    def __getitem__(self, index: Tensor) -> "Samples":
        return Samples(*(values[index] for values in vars(self).values()))

    def to(self, device: torch.device | str) -> "Samples":
        return Samples(*(values.to(device) for values in vars(self).values()))

    @property
    def hits(self) -> Tensor:
        return self.sources >= 0


def survey_bins(mixture: Mixture, count: int, side: float) -> ViewBins:
    """The bins for a mixture's objects. All ranks find the same."""
    rows = []
    for name in mixture.shares:
        shots = mixture.sources[name]
        for index in range(0, len(shots), -(-len(shots) // SURVEYED)):
            for shot in _variants(shots[index], mixture.mirror):
                table = torch.cat([shot.labels[:, None], shot.views[:, :1], box_size(shot.boxes)], 1)
                rows.append(pad(table[~shot.ignored].cpu(), (0, 1), value=name == "real"))
    if not len(objects := torch.cat(rows)):
        raise MvdetError("there is no object to train on, bar crowds and difficult ones: label some")
    return lay_out_bins(objects[:, 0].long(), objects[:, 1], objects[:, 2:4], objects[:, 4] > 0, count, side)


class WindowFit(DetectorFit):
    """Round 0 takes the closest windows and random negatives; later ones take what the detector responds to most."""

    detector: WindowDetector
    lowest = -torch.inf
    """The least response of a false alarm worth keeping."""

    def __init__(self, detector: WindowDetector, mixture: Mixture) -> None:
        super().__init__(detector)
        self.shares = [mixture.shares.get(name, 0.0) for name in SOURCES]
        self.mirror, self.seed = mixture.mirror, mixture.seed
        # Virtual views repeat the backgrounds of the real photos.
        self.searchable = {name: len(shots) for name, shots in mixture.sources.items() if name != "virtual"}
        self.searchable = self.searchable or {"virtual": len(mixture.sources["virtual"])}

    def run(self, mixture: Mixture, run: Run, rounds: int) -> None:
        loader = BatchedLoader(mixture.every_shot(), get_batch_size(run.device, BYTES_PER_SHOT))
        run.fit(self, mixture, loader, rounds, precision="32-true")

    def keep(self, number: int, windows: Tensor, hit: bool) -> Tensor:
        """What is stored (N, ...) of windows (N, D, h, w) of bin `number`."""
        raise NotImplementedError

    def pictures_wanted(self) -> int:
        """How many pictures this round searches for false alarms."""
        raise NotImplementedError

    def solve(self, bins: dict[int, Samples], weights: Tensor, pictures: int) -> None:
        """Fits one class's bins. An object weighs `weights[its source]`; `pictures` were searched this round."""
        raise NotImplementedError

    def configure_optimizers(self) -> None:
        return None

    def on_train_epoch_start(self) -> None:
        self._found: list[tuple[int, Samples]] = []
        self._passed = self._searched = 0

    def training_step(self, batch: Sequence[tuple[str, Shot]], index: int) -> Tensor:
        is_trained = self.current_epoch > 0
        checksums = torch.stack([shot.picture[:, ::CHECKSUM_STRIDE, ::CHECKSUM_STRIDE].sum() for _, shot in batch])
        folds = checksums.cpu() % FOLDS
        labelled = [
            (image_index, SOURCES.index(source), variant)
            for image_index, (source, shot) in enumerate(batch)
            if source != BACKGROUNDS
            for variant in _variants(shot, self.mirror)
        ]
        labelled_folds = folds[[image_index for image_index, _, _ in labelled]]
        sources = torch.tensor([source for _, source, _ in labelled])
        searched = [i for i, (source, _) in enumerate(batch) if source in self.searchable and self._is_turn()]
        rng = None if is_trained else Draws(self.seed, self._passed, self.global_rank)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for windows in extract_positive_windows(self.detector, [shot for _, _, shot in labelled], is_trained):
                self._store_windows(windows, labelled_folds, sources)
            for windows in mine_hard_negatives(
                self.detector, [batch[i][1] for i in searched], ALARMS, self.lowest, rng
            ):
                self._store_windows(windows, folds[searched])
        return torch.zeros((), requires_grad=True)  # with several ranks, Lightning insists on a loss

    def _is_turn(self) -> bool:
        """Spreads the pictures wanted evenly over those there are, starting elsewhere each round."""
        total, wanted = sum(self.searchable.values()), max(self.pictures_wanted(), world_size())
        turn = (self._passed + self.current_epoch) * wanted % total < wanted
        self._passed, self._searched = self._passed + 1, self._searched + turn
        return turn

    def _store_windows(self, windows: Windows, folds: Tensor, sources: Tensor | None = None) -> None:
        """Keep `windows` on the host. `folds` and `sources` (B,) belong to their images; negatives have no source."""
        image_indices = windows.image_indices.cpu()
        responses = windows.responses.cpu()
        bins = windows.bins.cpu()
        for bin_index in bins.unique().tolist():
            indices = (bins == bin_index).nonzero()[:, 0]
            features = windows.features[copy_to_device(indices, self.device)]
            samples = Samples(
                values=self.keep(bin_index, features, sources is not None).cpu(),
                responses=responses[indices],
                sources=torch.full_like(indices, -1) if sources is None else sources[image_indices[indices]],
                folds=folds[image_indices[indices]],
            )
            self._found.append((bin_index, samples))

    def on_train_epoch_end(self) -> None:
        shares, searched = zip(*from_all_ranks((self._found, self._searched)), strict=True)
        self._found, found = [], [pair for share in shares for pair in share]
        labels = self.detector.labels.tolist()
        for label in sorted(set(labels)):
            groups = {n: [s for m, s in found if m == n] for n, owner in enumerate(labels) if owner == label}
            bins = {number: Samples.join(group).to(self.device) for number, group in groups.items() if group}
            if not any(samples.hits.any() for samples in bins.values()):
                raise MvdetError(
                    f"no {self.detector.classes[label]} fits a window: they are too small or too thin; "
                    "use closer photos, or method=dense"
                )
            if self.current_epoch == 0 and all(samples.hits.all() for samples in bins.values()):
                raise MvdetError("the objects fill their photos, which leaves no negatives: give data.backgrounds=DIR")
            counts = torch.cat([s.sources[s.hits] for s in bins.values()]).bincount(minlength=len(SOURCES))
            weights = (torch.tensor(self.shares, device=self.device) / counts).where(counts > 0, 0)
            self.solve(bins, weights / weights.max(), sum(searched))

    def calibrate(self, bins: dict[int, Samples], pictures: int) -> None:
        """From one class's responses. Real objects are used if there are any, since the others are easier."""
        numbers = torch.tensor(list(bins), device=self.device)
        own = torch.cat([torch.full_like(samples.sources, n) for n, samples in enumerate(bins.values())])
        responses, sources = (torch.cat([getattr(s, name) for s in bins.values()]) for name in ("responses", "sources"))
        used = sources <= sources[sources >= 0].min()
        responses, own, hits = responses[used], own[used], sources[used] >= 0
        if self.lowest > -torch.inf:
            # A picture without a false alarm is evidence too: on easy data, it is all there is.
            quiet = torch.arange(max(pictures - int((~hits).sum()), 0), device=self.device) % len(bins)
            responses, hits = pad(responses, (0, len(quiet)), value=self.lowest), pad(hits, (0, len(quiet)))
            own = torch.cat([own, quiet])
        self.detector.calibration[numbers] = calibrate(responses, own, hits, pictures, len(bins))


def _variants(shot: Shot, mirror: bool) -> list[Shot]:
    return [shot, shot.mirrored()] if mirror else [shot]
