"""Training `method=kfan`: estimate, place the objects again and estimate anew, then calibrate."""

from dataclasses import replace

import torch
from torch import Tensor

from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.fitting import Run
from mvdet.detectors.kfan.detector import KfanDetector
from mvdet.detectors.kfan.edges import one_hot_labels
from mvdet.detectors.kfan.estimate import estimate_background, estimate_fan
from mvdet.detectors.kfan.settings import KfanSettings
from mvdet.detectors.windows.fit import FOLDS, Samples, WindowFit, survey_bins
from mvdet.detectors.windows.view_bins import ViewBins

ROUNDS = 3
BACKGROUND_WINDOWS = 1000


def train_kfan(mixture: Mixture, settings: KfanSettings, run: Run) -> KfanDetector:
    detector = KfanDetector(mixture.classes, survey_bins(mixture, settings.bins, settings.side), settings)
    KfanFit(detector, mixture).run(mixture, run, ROUNDS)
    return detector


class KfanFit(WindowFit):
    detector: KfanDetector

    @property
    def calibrating(self) -> bool:
        """The last round changes no fan, so that the responses that it gathers are those of the result."""
        return 0 < self.current_epoch == (self.trainer.max_epochs or 0) - 1

    def keep(self, number: int, windows: Tensor, hit: bool) -> Tensor:
        """Labels (N, 1, h, w)."""
        return windows.argmax(1, keepdim=True).byte()

    def pictures_wanted(self) -> int:
        return self.detector.settings.pictures if self.calibrating or self.current_epoch == 0 else 0

    def solve(self, bins: dict[int, Samples], weights: Tensor, pictures: int) -> None:
        if self.calibrating:
            self.calibrate({n: self._held_out(n, samples, weights) for n, samples in bins.items()}, pictures)
            return
        negatives = torch.cat([samples.values[~samples.hits] for samples in bins.values()])
        if len(negatives) and not self.detector.appearances.any():  # all classes share one background
            estimate_background(self.detector, one_hot_labels(negatives[:: 1 + len(negatives) // BACKGROUND_WINDOWS]))
        for number, samples in bins.items():
            if len((objects := samples[samples.hits]).values):
                estimate_fan(self.detector, number, one_hot_labels(objects.values), weights[objects.sources])

    def _held_out(self, number: int, samples: Samples, weights: Tensor) -> Samples:
        """With each object's response to a fan that did not see its picture: its own fan flatters it."""
        full, responses = self.detector, samples.responses.clone()
        bins = ViewBins(*(values[number, None] for values in (full.labels, full.azimuths, full.shapes)))
        fan = KfanDetector(full.classes, bins, full.settings).to(self.device)
        fan.reach, fan.background, fan.textures = full.reach, full.background, full.textures
        for fold in range(FOLDS):
            out, others = samples.hits & (samples.folds == fold), samples[samples.hits & (samples.folds != fold)]
            if out.any() and len(others.values):
                estimate_fan(fan, 0, one_hot_labels(others.values), weights[others.sources])
                responses[out] = fan.respond(one_hot_labels(samples.values[out])).amax((1, 2, 3))
        return replace(samples, responses=responses)
