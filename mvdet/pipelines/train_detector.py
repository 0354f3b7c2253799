"""Train a detector of any method, and write its model folder."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

import torch

from mvdet.detectors.data.scenes import SceneShots
from mvdet.detectors.fitting import Run
from mvdet.detectors.ranks import rank
from mvdet.detectors.storage import save_detector
from mvdet.errors import MvdetError
from mvdet.feature_maps.objects import Detector
from mvdet.feature_maps.voting import VotingDetector
from mvdet.pipelines.facing import write_facing_sheets
from mvdet.pipelines.finder import Finder
from mvdet.pipelines.gather import complete, label_unlabelled, mix, save_inferred
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.pipelines.training.choice import Choice, choose
from mvdet.pipelines.training.methods import adapt_method, fit_method
from mvdet.pipelines.training.viewpoints import with_viewpoints
from mvdet.render.catalogue import Catalogue

log = logging.getLogger(__name__)


def train_detector(
    settings: TrainSettings, folder: Path, device: torch.device, catalogue: Catalogue | None = None
) -> Detector:
    """Writes the model, its logs and its pictures into `folder`. A `catalogue` stands in for all of `data.*`."""
    run = Run(folder, device, settings.trainer)
    run.trainer()  # a mistake in its keys is best found now
    given = (
        Choice(catalogue.names, catalogue) if catalogue else choose(settings.data, settings.mix.held_out, settings.seed)
    )
    method = _method(settings.method, given)
    choice = complete(given, settings, folder, device)
    voting = method in ("feature_maps", "dense")
    if not voting:  # these cannot go on from a trained model, so they get all their photos at once
        choice = replace(choice, unlabelled=label_unlabelled(choice, settings, folder, device))
    mixture = mix(choice, settings, device)
    if choice.catalogue and rank() == 0:
        scenes = mixture.sources.get("cad")
        write_facing_sheets(choice.catalogue, folder, scenes.maker.bank if isinstance(scenes, SceneShots) else None)
    detector = fit_method(method, mixture, choice.catalogue, settings, run).to(device).eval()
    if isinstance(detector, VotingDetector) and (own := label_unlabelled(choice, settings, folder, device, detector)):
        adapt_method(detector, mixture, own, choice.catalogue, settings, run)
    if rank() == 0:
        save_detector(folder, detector, asdict(settings))
        # These methods learn viewpoints from the meshes, so they need none beforehand and can give them afterwards.
        knows_views = choice.catalogue and voting
        save_inferred(given, with_viewpoints(choice.photos, Finder(detector)) if knows_views else choice.photos, folder)
    run.clean_up()
    return detector


def _method(wanted: str | None, choice: Choice) -> str:
    """3D Feature Maps are the most accurate, and need meshes of every class."""
    lacking = choice.classes[len(choice.catalogue.names) if choice.catalogue else 0 :]
    if lacking and wanted == "feature_maps":
        raise MvdetError(f"method=feature_maps needs meshes of {lacking[0]}: give data.cad=FOLDER, or use method=dense")
    if lacking and choice.catalogue and wanted is None:
        log.info("There are no meshes of %s, so the model will give viewpoints but no 3D poses", ", ".join(lacking))
    return wanted or ("dense" if lacking else "feature_maps")
