"""The keys of `mvdet synth`."""

from dataclasses import dataclass, field

from mvdet.errors import MvdetError
from mvdet.pipelines.settings import DataSettings
from mvdet.render.layout import SceneSettings
from mvdet.render.views import ViewSettings

FORMATS = ("coco", "yolo", "yolo-seg", "voc", "bop")
MILLIMETRES = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "in": 25.4}
SIDES = (32, 4096)
SCENES = 1000


@dataclass(frozen=True)
class TurnSettings:
    """How virtual views are made."""

    views: list[list[float]] | None = None
    """[azimuth, elevation] pairs; each object gets those in its reach. Left out: the model's views."""
    category: str | None = None
    """The set's class to turn. Left out: the one that the model is named after."""
    mirror: bool = True
    """Whether views out of an object's reach are made as mirror images."""
    own_background: bool = False
    """Whether objects stay in their own photos even where `data.backgrounds` is given."""
    max_side: int = 640
    """Larger photos are scaled down to this."""

    def __post_init__(self) -> None:
        if self.views is not None and not (self.views and all(len(v) == 2 and abs(v[1]) <= 90 for v in self.views)):
            raise MvdetError(f"turn.views={self.views}: give [azimuth,elevation] pairs, such as [[0,0],[45,10]]")


@dataclass(frozen=True)
class SynthSettings:
    out: str
    data: DataSettings = field(default_factory=DataSettings)
    model: str | None = None
    """The Potemkin model that turns the objects of `data.photos`."""
    count: int | None = None
    """The number of scenes, and the most virtual views. Left out: 1,000 scenes, and every view."""
    format: str = "coco"
    scene: SceneSettings = field(default_factory=SceneSettings)
    views: ViewSettings = field(default_factory=ViewSettings)
    turn: TurnSettings = field(default_factory=TurnSettings)
    parts: bool = True
    """Whether parts are labelled."""
    unit: str | None = None
    """The meshes' unit, for BOP. Left out: metres for glTF, else millimetres."""
    quality: int = 92
    """Of the JPEG files."""
    batch: int | None = None
    """Scenes rendered at a time; another size gives other scenes. Left out: 4 on the CPU, and by memory on a GPU."""
    renderer: str = "auto"
    """`pytorch3d` uses its rasteriser."""
    shard: int | None = None
    """This process's number, from 0. Left out: torchrun's or srun's."""
    shards: int | None = None
    seed: int = 0
    device: str = "auto"
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise MvdetError(f"format={self.format} is unknown: use {', '.join(FORMATS)}")
        if self.model is not None and self.data.photos is None:
            raise MvdetError("model turns the objects of labelled photos: give data.photos=SET too")
        if self.data.photos is not None and self.model is None:
            raise MvdetError("data.photos needs a model to turn them: give model=MODEL, from train method=potemkin")
        if self.data.photos is None and (self.data.shots is not None or self.data.azimuths is not None):
            raise MvdetError("data.shots and data.azimuths choose among photos: for meshes, use count and views")
        if self.data.validation is not None:
            raise MvdetError("synth validates nothing: leave out data.validation")
        if self.format == "bop" and self.model is not None:
            raise MvdetError("format=bop needs meshes and poses, which virtual views lack: use coco, yolo or voc")
        if self.unit is not None and self.unit not in MILLIMETRES:
            raise MvdetError(f"unit={self.unit} is unknown: use {', '.join(MILLIMETRES)}")
        for key, value, (low, high) in (
            ("count", self.count, (1, 10**9)),
            ("batch", self.batch, (1, 1024)),
            ("quality", self.quality, (1, 100)),
            ("scene.width", self.scene.width, SIDES),
            ("scene.height", self.scene.height, SIDES),
            ("turn.max_side", self.turn.max_side, SIDES),
            ("scene.groups", self.scene.groups, (1, 60)),
        ):
            if value is not None and not low <= value <= high:
                raise MvdetError(f"{key}={value} is out of range: give a number from {low} to {high:,}")
        for key, ends in (("scene.object_size", self.scene.object_size), ("scene.focal", self.scene.focal)):
            if len(ends) != 2 or not 0 < ends[0] <= ends[1]:
                raise MvdetError(f"{key}={ends} is no range: give [lowest,highest], both above 0")
