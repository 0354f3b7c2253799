"""A `FeatureMapDetector` from a model folder."""

from torch import Tensor

from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.feature_maps.codebook.svm import PreFilter
from mvdet.feature_maps.codebook.voter import Codebook, CodebookVoter
from mvdet.feature_maps.compare.parts import Parts
from mvdet.feature_maps.detector import FeatureMapDetector
from mvdet.feature_maps.hypotheses import Voter
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.settings import SearchSettings
from mvdet.features.base import Extractor
from mvdet.features.build import FeatureSettings, build_extractor
from mvdet.io.model_folder import SavedModel
from mvdet.render.catalogue import ClassShapes


def restore_detector(saved: SavedModel, extractor: Extractor | None = None) -> FeatureMapDetector:
    """`extractor` stands in for the one that the model names."""
    description = saved.description

    def tensors(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): value for name, value in saved.tensors.items() if name.startswith(prefix)}

    extractor = extractor or build_extractor(FeatureSettings(**description["features"]))
    voter: Voter
    if "learned" in description:
        voter = LearnedVoter(extractor.dimensions, len(description["classes"]), **description["learned"])
    else:
        tables, prefilter = Codebook(**tensors("voter.tables.")), PreFilter(**tensors("voter.prefilter."))
        voter = CodebookVoter(tables, prefilter, CodebookSettings(**description["codebook"]))
    shapes, search = ClassShapes(**tensors("geometry.")), SearchSettings(**description["search"])
    parts = Parts(tensors("parts.")) if tensors("parts.") else None
    detector = FeatureMapDetector(description["classes"], shapes, extractor, voter, search, parts)
    detector.load_state_dict(saved.tensors)
    return detector.eval()
