"""Training `method=hog`: support vector machines, and rounds of hard-negative mining."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.fitting import Run
from mvdet.detectors.hog.detector import UNTRAINED, HogDetector
from mvdet.detectors.hog.settings import HogSettings
from mvdet.detectors.hog.svm import fit_svms
from mvdet.detectors.windows.fit import FOLDS, Samples, WindowFit, survey_bins

EASY = -1.1
"""A negative that scores less lies well beyond the margin, and is forgotten."""


def train_hog(mixture: Mixture, settings: HogSettings, run: Run) -> HogDetector:
    detector = HogDetector(mixture.classes, survey_bins(mixture, settings.bins, settings.side), settings)
    HogFit(detector, mixture).run(mixture, run, settings.rounds)
    return detector


class HogFit(WindowFit):
    detector: HogDetector
    lowest = -1.0

    def __init__(self, detector: HogDetector, mixture: Mixture) -> None:
        super().__init__(detector, mixture)
        self.settings: HogSettings = detector.settings
        self.masks: Tensor
        self.register_buffer("masks", detector.covered(self.settings.margin), persistent=False)
        self.negatives: dict[int, Samples] = {}

    def keep(self, number: int, windows: Tensor, hit: bool) -> Tensor:
        return windows[:, :, self.masks[number]].flatten(1).half()

    def pictures_wanted(self) -> int:
        """The first templates are poor, and a few pictures give them enough to learn from."""
        early = self.current_epoch < min(2, self.settings.rounds - 1)
        return self.settings.pictures // 4 if early else self.settings.pictures

    def solve(self, bins: dict[int, Samples], weights: Tensor, pictures: int) -> None:
        held_out = {}
        for number, fresh in bins.items():
            earlier = self.negatives.get(number, fresh).to(self.device)
            samples = Samples.join([fresh, earlier[~torch.isin(_checksums(earlier), _checksums(fresh))]])
            if not samples.hits.any():
                self._retire(number)
            elif not samples.hits.all():
                held_out[number] = replace(fresh, responses=self._fit(number, samples, weights)[: len(fresh.hits)])
        if held_out:
            self.calibrate(held_out, pictures)

    def _retire(self, number: int) -> None:
        """Every object prefers another bin, so this one cannot learn from its false alarms."""
        self.detector.templates[number], self.detector.biases[number] = 0, UNTRAINED
        self.detector.calibration[number] = self.detector.calibration.new_tensor([1, 0])
        self.negatives.pop(number, None)

    def _fit(self, number: int, samples: Samples, weights: Tensor) -> Tensor:
        """Sets a bin's template. Returns each sample's response (N,) to a template that did not see its picture."""
        values, hits, settings = samples.values.float(), samples.hits, self.settings
        costs = settings.penalty * torch.where(hits, settings.object_weight * weights[samples.sources], 1)
        seen = samples.folds != torch.arange(FOLDS + 1, device=self.device)[:, None]
        # A fold that holds all of a bin's objects, or all of its negatives, cannot be left out.
        seen |= ~((seen & hits).any(1) & (seen & ~hits).any(1))[:, None]
        templates, biases = fit_svms(values, hits, costs * seen)
        responses = values @ templates.T + biases
        self.detector.templates[number, :, self.masks[number]] = templates[-1].view(
            self.detector.templates.shape[1], -1
        )
        self.detector.biases[number] = biases[-1]
        hardness, order = responses[:, -1].masked_fill(hits, -torch.inf).topk(min(settings.negatives, len(hits)))
        self.negatives[number] = samples[order[hardness > EASY]].to("cpu")
        return responses.gather(1, samples.folds[:, None])[:, 0]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["negatives"] = {number: vars(samples) for number, samples in self.negatives.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.negatives = {number: Samples(**samples) for number, samples in checkpoint["negatives"].items()}


def _checksums(samples: Samples) -> Tensor:
    """(N,) which tell a negative that is mined again."""
    bits = samples.values.view(torch.int16)[:, ::7].long()
    return (bits * torch.arange(1, bits.shape[1] + 1, device=bits.device) ** 2).sum(1)
