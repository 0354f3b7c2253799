"""Go on training a learned voter, on model-labelled photos beside the pictures that it has learned from."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from mvdet.detectors.data.mixture import BACKGROUNDS, Mixture
from mvdet.detectors.data.photos import PhotoShots
from mvdet.detectors.dense.harvest import Harvester
from mvdet.detectors.dense.train import fit_harvests, harvest_scenes
from mvdet.detectors.fitting import Run
from mvdet.feature_maps.background import BackgroundStatistics
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.voting import VotingDetector
from mvdet.io.records import Photo

log = logging.getLogger(__name__)

STEPS, RATE = 1 / 4, 1 / 3
"""As shares of the first training's."""
CROPS_TO_AN_EXAMPLE = 16
"""At most, so that a few photos cannot outweigh the meshes."""
KEPT = 0.5
"""How far the weights go back to where they were. At 0, photos of one class cost the others accuracy."""


def adapt_votes(
    detector: VotingDetector,
    mixture: Mixture,
    photos: Sequence[Photo],
    share: float,
    settings: LearnedSettings,
    run: Run,
    statistics: BackgroundStatistics | None = None,
) -> None:
    """After `train_votes` with the same arguments. The photos give `share` times as many pictures as that made.

    The view templates stay as they are, since refitted to the photos they swap front and back more often.
    """
    learned = harvest_scenes(Harvester(mixture, detector, statistics), settings, run)
    examples = sum(not label.difficult for photo in photos for label in photo.annotations)
    share = min(share, CROPS_TO_AN_EXAMPLE * examples / settings.close_scenes)
    steps, run = prod(run.schedule(settings.steps)), run.next_stage("adapting")
    settings = replace(
        settings,
        close_scenes=round(share * settings.close_scenes),
        wide_scenes=round(share * settings.wide_scenes),
        steps=max(round(STEPS * steps), 1),
        learning_rate=RATE * settings.learning_rate,
        finetune=False,
    )
    sources = {"unlabelled": PhotoShots(photos, mixture.classes), BACKGROUNDS: mixture.sources.get(BACKGROUNDS, ())}
    own = Mixture(mixture.classes, sources, None, mixture.validation, mixture.mirror, mixture.seed, mixture.device)
    harvester = Harvester(own, detector, statistics)
    before = [weights.detach().clone() for weights in detector.voter.parameters()]
    log.info("Adapting to %d pictures of the photos", settings.close_scenes + settings.wide_scenes)
    fit_harvests(detector, harvester, [*learned, *harvest_scenes(harvester, settings, run)], settings, run)
    for weights, old in zip(detector.voter.parameters(), before, strict=True):
        weights.detach().lerp_(old, KEPT)
