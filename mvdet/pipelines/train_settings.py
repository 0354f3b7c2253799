"""The keys of `mvdet train`."""

from dataclasses import dataclass, field
from typing import Any

from mvdet.detectors.data.settings import MixSettings
from mvdet.detectors.dense.settings import DenseSettings
from mvdet.detectors.hog.settings import HogSettings
from mvdet.detectors.kfan.settings import KfanSettings
from mvdet.detectors.torchvision.settings import TorchvisionSettings
from mvdet.errors import MvdetError
from mvdet.feature_maps.settings import FeatureMapSettings
from mvdet.features.build import FeatureSettings
from mvdet.pipelines.experiments.settings import StudySettings
from mvdet.pipelines.settings import DataSettings
from mvdet.pipelines.training.settings import InferSettings
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.render.views import ViewSettings

METHODS = ("feature_maps", "dense", "hog", "kfan", "torchvision", "potemkin")


@dataclass(frozen=True)
class TrainSettings:
    out: str
    """The model folder to write."""
    data: DataSettings = field(default_factory=DataSettings)
    method: str | None = None
    """Left out: the most accurate pipeline for the data given."""
    virtual: bool | None = None
    """Whether photos are multiplied by Potemkin views. Left out: only where `potemkin` is given."""
    potemkin: str | None = None
    """The Potemkin model that makes them. Left out: one for each class, from its meshes, else from its photos."""
    mix: MixSettings = field(default_factory=MixSettings)
    infer: InferSettings = field(default_factory=InferSettings)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    views: ViewSettings = field(default_factory=ViewSettings)
    feature_maps: FeatureMapSettings = field(default_factory=FeatureMapSettings)
    dense: DenseSettings = field(default_factory=DenseSettings)
    hog: HogSettings = field(default_factory=HogSettings)
    kfan: KfanSettings = field(default_factory=KfanSettings)
    torchvision: TorchvisionSettings = field(default_factory=TorchvisionSettings)
    study: StudySettings = field(default_factory=StudySettings)
    potemkin_fit: PotemkinSettings = field(default_factory=PotemkinSettings)
    renderer: str = "auto"
    """`pytorch3d` uses its rasteriser."""
    trainer: dict[str, Any] = field(default_factory=dict)
    """Arguments of Lightning's `Trainer`."""
    plugins: list[str] = field(default_factory=list)
    """Modules to import first, such as one that defines your own extractor."""
    seed: int = 0
    device: str = "auto"
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.method not in (None, *METHODS):
            raise MvdetError(f"method={self.method} is unknown: use {', '.join(METHODS)}")

    @property
    def turning(self) -> bool:
        return self.potemkin is not None if self.virtual is None else self.virtual

    @property
    def upright(self) -> bool:
        return self.views.roll[1] - self.views.roll[0] <= 90
