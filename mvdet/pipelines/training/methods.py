"""Each detecting method's own training, given its data."""

from collections.abc import Sequence
from pkgutil import resolve_name

import torch

from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.data.scenes import SceneShots
from mvdet.detectors.dense.adapt import adapt_votes
from mvdet.detectors.dense.detector import DenseDetector
from mvdet.detectors.dense.train import train_votes
from mvdet.detectors.fitting import Run
from mvdet.errors import MvdetError
from mvdet.feature_maps.background import BackgroundStatistics, load_statistics
from mvdet.feature_maps.codebook.train import train_codebook_voter
from mvdet.feature_maps.codebook.training_data import TrainingData
from mvdet.feature_maps.compare.chart import chart
from mvdet.feature_maps.compare.parts import Parts
from mvdet.feature_maps.detector import FeatureMapDetector
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.objects import Detector
from mvdet.feature_maps.voting import VotingDetector
from mvdet.features.base import Extractor
from mvdet.features.build import build_extractor
from mvdet.io.records import Photo
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.render.catalogue import Catalogue
from mvdet.render.draws import Draws
from mvdet.render.views import spread_views


def fit_method(
    method: str, mixture: Mixture, catalogue: Catalogue | None, settings: TrainSettings, run: Run
) -> Detector:
    torch.manual_seed(settings.seed)
    if method == "feature_maps" and catalogue:
        return _feature_maps(mixture, catalogue, settings, run)
    if method == "dense":
        return _dense(mixture, catalogue, settings, run)
    return resolve_name(f"mvdet.detectors.{method}.train:train_{method}")(mixture, getattr(settings, method), run)


def adapt_method(
    detector: VotingDetector,
    mixture: Mixture,
    photos: Sequence[Photo],
    catalogue: Catalogue | None,
    settings: TrainSettings,
    run: Run,
) -> None:
    """Goes on from `fit_method` with the same arguments, to learn from model-labelled photos too."""
    share = settings.mix.unlabelled / sum(getattr(settings.mix, source) for source in mixture.shares)
    budget = _budget(detector, mixture, catalogue, settings)
    adapt_votes(detector, mixture, photos, share, budget, run, _statistics(settings, run.device))


def _feature_maps(mixture: Mixture, catalogue: Catalogue, settings: TrainSettings, run: Run) -> Detector:
    recipe, (extractor, statistics) = settings.feature_maps, _features(settings, run.device)
    if not isinstance(scenes := mixture.sources.get("cad"), SceneShots):
        raise MvdetError("poses are learned from rendered scenes: give mix.cad above 0, or use method=dense")
    if recipe.voter == "codebook" or (recipe.voter == "auto" and extractor.stride is None):
        if len(mixture.shares) > 1 or settings.data.unlabelled:
            raise MvdetError(
                "a codebook is made from meshes alone: leave out data.photos and data.unlabelled, or use features=dino"
            )
        backdrops = scenes.maker.backdrops
        data = TrainingData(catalogue, extractor, backdrops, statistics, run.device, settings.seed, settings.renderer)
        words = train_codebook_voter(data, recipe.codebook)
        return FeatureMapDetector(catalogue.names, catalogue.shapes, extractor, words, recipe.search)
    voter = _voter(extractor, mixture, recipe.learned)
    detector = FeatureMapDetector(catalogue.names, catalogue.shapes, extractor, voter, recipe.search).to(run.device)
    train_votes(detector, mixture, _budget(detector, mixture, catalogue, settings), run, statistics, settings.upright)
    if catalogue.exact_parts and recipe.atlas_views:
        views = spread_views(settings.views, recipe.atlas_views, recipe.atlas_views // 5 + 1)
        atlas = chart(scenes.maker, catalogue.exact_parts, views, extractor, Draws(settings.seed, -4))
        detector.parts = Parts.of(catalogue, atlas, settings.upright)
    return detector


def _dense(mixture: Mixture, catalogue: Catalogue | None, settings: TrainSettings, run: Run) -> Detector:
    extractor, statistics = _features(settings, run.device)
    voter = _voter(extractor, mixture, settings.dense)
    detector = DenseDetector(mixture.classes, extractor, voter, settings.dense.search).to(run.device)
    detector.symmetric.fill_(mixture.mirror)
    train_votes(detector, mixture, _budget(detector, mixture, catalogue, settings), run, statistics, settings.upright)
    return detector


def _budget(
    detector: VotingDetector, mixture: Mixture, catalogue: Catalogue | None, settings: TrainSettings
) -> LearnedSettings:
    if catalogue and isinstance(detector, FeatureMapDetector):
        return settings.feature_maps.learned.sized_for_meshes(catalogue.counts)
    return settings.dense.sized(len(mixture.sources.get("real", ())) + len(catalogue.meshes if catalogue else ()))


def _features(settings: TrainSettings, device: torch.device) -> tuple[Extractor, BackgroundStatistics | None]:
    extractor = build_extractor(settings.features)
    extractor.fetch_weights()
    return extractor.eval().to(device), _statistics(settings, device)


def _statistics(settings: TrainSettings, device: torch.device) -> BackgroundStatistics | None:
    source = settings.feature_maps.statistics
    return None if settings.data.backgrounds else load_statistics(source, settings.features, device)


def _voter(extractor: Extractor, mixture: Mixture, settings: LearnedSettings) -> LearnedVoter:
    return LearnedVoter(extractor.dimensions, len(mixture.classes), settings.width, settings.dilations)
