"""Train a detector's learned voter on a mixture."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mvdet.detectors.data.batch import Batch
from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.dense.detector import DenseDetector
from mvdet.detectors.dense.fit import CachedBatch, VoteFit, sample_cached_batch
from mvdet.detectors.dense.fit_templates import fit_templates
from mvdet.detectors.dense.harvest import Harvest, Harvester
from mvdet.detectors.dense.targets import Targets
from mvdet.detectors.fitting import Run
from mvdet.feature_maps.background import BackgroundStatistics
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.voting import VotingDetector

log = logging.getLogger(__name__)

CLOSE, WIDE, STEPS = range(3)
"""Streams of draws."""


def train_votes(
    detector: VotingDetector,
    mixture: Mixture,
    settings: LearnedSettings,
    run: Run,
    statistics: BackgroundStatistics | None = None,
    upright: bool = True,
) -> None:
    """`upright` says that the objects roll little, which the view templates need."""
    settings.check()
    harvester = Harvester(mixture, detector, statistics)
    harvester.fit_standardisation(settings.close)

    def prepare() -> list[Harvest]:
        log.info("Making %d pictures", settings.close_scenes + settings.wide_scenes)
        harvests = harvest_scenes(harvester, settings, run)
        if upright:
            fit_templates(harvester.voter.templates, harvests[0])
        if isinstance(detector, DenseDetector):
            detector.taught.copy_(_taught_angles(harvests, len(detector.classes)))
        return harvests

    if settings.finetune:
        detector.extractor.float().requires_grad_()
        _fit(detector, harvester, (), partial(_fresh_batch, harvester, settings), settings, run)
        detector.extractor.requires_grad_(False)
        prepare()  # the templates are of the features as they now are
    else:
        fit_harvests(detector, harvester, prepare(), settings, run)


def harvest_scenes(harvester: Harvester, settings: LearnedSettings, run: Run) -> list[Harvest]:
    """The close and the wide ones. A second call in the same run gives the same ones."""
    cache = run.scratch / ("tuned" if settings.finetune else "frozen")
    return [
        harvester(settings.close_scenes, settings.close, CLOSE, cache),
        harvester(settings.wide_scenes, settings.wide, WIDE, cache),
    ]


def fit_harvests(
    detector: VotingDetector, harvester: Harvester, harvests: Sequence[Harvest], settings: LearnedSettings, run: Run
) -> None:
    def batch(step: int) -> CachedBatch:
        return sample_cached_batch(harvests, settings.batch_patches, harvester.mixture.draws(STEPS, step))

    _fit(detector, harvester, harvests, batch, settings, run)


def _fit(
    detector: VotingDetector,
    harvester: Harvester,
    harvests: Sequence[Harvest],
    batch: Callable[[int], Any],
    settings: LearnedSettings,
    run: Run,
) -> None:
    mixture, (epochs, each) = harvester.mixture, run.schedule(settings.steps)
    module = VoteFit(detector, harvester, harvests, settings, epochs * each)
    run.fit(module, mixture, mixture.steps(batch, each), epochs, gradient_clip_val=5.0)


def _fresh_batch(harvester: Harvester, settings: LearnedSettings, step: int) -> Batch:
    wide = harvester.mixture.draws(STEPS, step).chance(0.15) and settings.wide_scenes > 0
    scenes = harvester.on_grid(settings.wide if wide else settings.close)
    count = max(settings.batch_patches * harvester.stride**2 // (scenes.width * scenes.height), 1)
    return harvester.mixture.batch(step, count, scenes, STEPS + 1)


def _taught_angles(harvests: Sequence[Harvest], classes: int) -> Tensor:
    """(C, 3)"""
    counts = torch.zeros(classes, 3, device=harvests[0].targets.device)
    for harvest in harvests:
        targets = Targets.unpack(harvest.targets.flatten(0, 1))
        counts.index_add_(0, targets.label, targets.views.isfinite() * targets.weight[:, None])
    return counts > 0
