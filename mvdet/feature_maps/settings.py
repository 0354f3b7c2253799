"""The settings of 3D Feature Maps. The defaults are the DINOv2 recipe."""

from dataclasses import dataclass, field, fields

from mvdet.errors import MvdetError
from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.feature_maps.learned.settings import LearnedSettings

VOTERS = ("auto", "learned", "codebook")
MAY_BE_ZERO = {"second_looks", "pose_looks", "comparisons", "refinements"}
MAY_BE_ZERO |= {"worth_a_look", "worth_posing", "trust", "threshold"}
LARGEST = 8192


@dataclass(frozen=True)
class SearchSettings:
    """How a photo is searched. They are saved with the model, and `mvdet detect` can override them."""

    levels: list[int] = field(default_factory=lambda: [252, 672])
    """The first look scales the photo's longer side to each of these."""
    tile: int = 448
    """Dense features of a larger level are made in tiles, so that their cost grows only as its area does."""
    hypotheses: int = 24
    """The most vote maxima taken from each level."""
    second_looks: int = 14
    """The most candidates that get a zoomed crop. Only votes that carry position have a second look."""
    worth_a_look: float = 0.02
    """The least evidence for which a candidate gets one."""
    pose_looks: int = 4
    """The most detections whose pose is fitted again, in a tight crop and its mirror image."""
    worth_posing: float = 0.2
    """The least score for which a detection gets that."""
    comparisons: int = 12
    """The most detections of exact parts whose pose is refined by rendering them."""
    zoom: int = 224
    margin: float = 1.35
    """A crop's side over its box's longer side."""
    samples: int = 128
    """RANSAC's triples for each hypothesis."""
    instances: int = 3
    """How many objects in like poses one vote maximum may hide, where votes carry no position."""
    max_turn: float = 35.0
    """Degrees that the fitted pose may lie from the voted one."""
    refinements: int = 8
    """Iterations of pose refinement; 0 keeps P3P's closed form."""
    trust: float = 6.0
    """How firmly refinement holds to the voted rotation, relative to the matches."""
    threshold: float = 0.5
    """The lowest score kept, unless the caller names one."""
    focal: float = 1.4
    """The training camera's focal length, in lengths of the picture's longer side."""

    def __post_init__(self) -> None:
        for item in fields(self):
            value, lowest = getattr(self, item.name), 0 if item.name in MAY_BE_ZERO else 1e-9
            values = value if item.name == "levels" and isinstance(value, list) and value else [value]
            kinds = (int, float) if item.type is float else int
            if isinstance(value, list) != (item.name == "levels") or not all(
                isinstance(v, kinds) and lowest <= v <= LARGEST for v in values
            ):
                example = getattr(SearchSettings(), item.name)
                raise MvdetError(f"search.{item.name}={value} is not usable: give a value like {example}")


@dataclass(frozen=True)
class FeatureMapSettings:
    voter: str = "auto"
    """`learned`, `codebook`, or `auto`: learned where the features are dense."""
    learned: LearnedSettings = field(default_factory=LearnedSettings)
    codebook: CodebookSettings = field(default_factory=CodebookSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    atlas_views: int = 1400
    """How densely each exact part is charted, as views of all rotations. At 0, the model keeps no mesh."""
    statistics: str | None = None
    """A folder from `mvdet backgrounds`, used where there is no `data.backgrounds`. Left out: the shipped ones."""

    def __post_init__(self) -> None:
        if self.atlas_views < 0:
            raise MvdetError(f"feature_maps.atlas_views={self.atlas_views} is negative: give 0 or more")
        if self.voter not in VOTERS:
            raise MvdetError(f"feature_maps.voter={self.voter} is unknown: use {', '.join(VOTERS)}")
