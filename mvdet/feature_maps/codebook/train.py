"""Build the codebook voter: harvest each class, fit the pre-filter, cluster (section 3)."""

import logging

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mvdet.errors import MvdetError
from mvdet.feature_maps.background import background_descriptors
from mvdet.feature_maps.codebook.harvest import FeatureMap, FeatureMapBuilder
from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.feature_maps.codebook.svm import PreFilter
from mvdet.feature_maps.codebook.training_data import TrainingData
from mvdet.feature_maps.codebook.voter import Codebook, CodebookVoter
from mvdet.geometry.clustering import kmeans
from mvdet.render.backdrops import Backdrops
from mvdet.render.bank import MeshBank
from mvdet.render.draws import Draws

log = logging.getLogger(__name__)

BACKGROUND_PER_WORD = 25
SVM_SAMPLES = 2000


def train_codebook_voter(data: TrainingData, settings: CodebookSettings) -> CodebookVoter:
    draws, bank = Draws(data.seed), MeshBank.pack(data.catalogue.meshes).to(data.device)
    synthetic = Backdrops.generated(16, data.seed + 1).to(data.device)
    builder = FeatureMapBuilder(
        data.extractor, bank, data.backdrops.to(data.device), synthetic, settings, data.renderer
    )
    maps = []
    for label, name in enumerate(data.catalogue.names):
        maps.append(builder(name, (data.catalogue.shapes.labels == label).nonzero()[:, 0], Draws(data.seed, label)))
        if len(maps[-1].cells) == 0:
            raise MvdetError(
                f"class {name} has no stable feature: use features=dino, or feature_maps.codebook.filtering=false"
            )
        log.info("%s: %d features", name, len(maps[-1].cells))
    count = BACKGROUND_PER_WORD * settings.words
    if data.statistics is None:
        background = background_descriptors(data.extractor, builder.real, count, draws)
    else:
        background = data.statistics.sample(data.statistics.choose(count, draws), draws)
    if len(background) < 4:
        raise MvdetError("data.backgrounds shows no features: give photos of ordinary scenes, or leave it out")
    background = normalize(background, dim=-1)
    prefilter = PreFilter.passing_all(background)
    if settings.discard > 0:
        objects = torch.cat([feature_map.descriptors for feature_map in maps])
        objects = objects[torch.randperm(len(objects), generator=draws.generator)[:SVM_SAMPLES]]
        prefilter = PreFilter.fit(objects, background[: SVM_SAMPLES * 4 // 3], settings.discard)
    return CodebookVoter(build_codebook(maps, background, settings.words, draws), prefilter, settings)


def build_codebook(maps: list[FeatureMap], background: Tensor, words: int, draws: Draws) -> Codebook:
    """Up to `words` for each class's map, and as many for the background's descriptors (N, D)."""
    groups = [feature_map.descriptors for feature_map in maps] + [background]
    centres, assignments = zip(*(kmeans(group, words, generator=draws.generator) for group in groups), strict=True)
    sizes = torch.tensor([len(group) for group in centres], device=background.device)
    firsts = sizes.cumsum(0) - sizes
    return Codebook(
        words=torch.cat(centres),
        word_labels=torch.repeat_interleave(sizes),
        entry_words=torch.cat([assignments[label] + firsts[label] for label in range(len(maps))]),
        entry_cells=torch.cat([feature_map.cells for feature_map in maps]),
        entry_weights=torch.cat([feature_map.weights for feature_map in maps]),
        entry_points=torch.cat([feature_map.points for feature_map in maps]),
    )
