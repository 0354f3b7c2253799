"""`mvdet detect`: run a model over photos or a video, and write detections and pictures."""

from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from mvdet import __version__
from mvdet.errors import MvdetError
from mvdet.io.cameras import read_camera
from mvdet.io.model_folder import DESCRIPTION_FILE
from mvdet.io.records import Photo, PhotoSet
from mvdet.io.sets import open_photos, open_set
from mvdet.io.video import is_video
from mvdet.pipelines.detect_jobs import DETECTIONS, PhotoJob, Search, VideoJob
from mvdet.pipelines.finder import Finder
from mvdet.pipelines.fingerprint import fingerprint, plugin_sources
from mvdet.pipelines.inputs import iterate_dataset_files, list_paths
from mvdet.pipelines.jobs import run_job
from mvdet.pipelines.plugins import import_plugins
from mvdet.pipelines.shards import Shard


@dataclass(frozen=True)
class DetectSettings:
    model: str
    input: str
    """A photo, a folder, a glob, a video or a labelled set."""
    out: str
    split: str | None = None
    images: str | None = None
    """The set's photos, where they lie elsewhere."""
    camera: str | None = None
    """A camera.json. Left out: the set's own, else the EXIF focal length, else the training camera."""
    threshold: float | None = None
    """The lowest score kept. Left out: the model's."""
    given_boxes: bool = False
    """Estimate a pose for each labelled box, and search for nothing."""
    draw: bool = True
    search: dict[str, Any] = field(default_factory=dict)
    """Overrides of the model's `SearchSettings`."""
    plugins: list[str] = field(default_factory=list)
    shard: int | None = None
    """This process's number, from 0. Left out: torchrun's or srun's."""
    shards: int | None = None
    device: str = "auto"
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise MvdetError(f"threshold={self.threshold} is outside the scores' range: give a number from 0 to 1")
        if self.given_boxes and is_video(self.input):
            raise MvdetError(f"{self.input}: a video has no labelled boxes; leave out given_boxes")


@dataclass(frozen=True)
class DetectResult:
    path: Path
    """detections.json"""
    photos: int
    detections: int
    skipped: list[str]
    """One line for each photo that could not be used."""
    published: bool = True
    """False while other shards are unfinished. The figures are then this shard's."""


def detect(settings: DetectSettings) -> DetectResult:
    """A killed run goes on where it stopped, when it is started again with the same files and settings."""
    shard, source = Shard.find(settings.shard, settings.shards), Path(settings.input).expanduser()
    import_plugins(settings.plugins)
    if is_video(source):
        photos = PhotoSet((Photo(source, source.name, 1),))
    else:
        photos = (open_set if settings.given_boxes else open_photos)(settings.input, settings.split, settings.images)
    device = shard.device(settings.device)
    finder = Finder.load(settings.model, str(device), search=settings.search)
    camera = read_camera(settings.camera) if settings.camera else None
    key = fingerprint(
        __version__,
        replace(settings, out="", overwrite=False, shard=None, shards=None, device=device.type),
        Path(settings.model, DESCRIPTION_FILE).expanduser().read_bytes(),  # it holds the tensors' checksum
        plugin_sources(settings.plugins),
        camera,
        replace(
            photos, annotation_files=(), photos=tuple(_as_used(photo, settings.given_boxes) for photo in photos.photos)
        ),
    )
    search = Search(finder, camera, settings.threshold, settings.given_boxes)
    job = (VideoJob if is_video(source) else PhotoJob)(photos, search, settings.draw, key)
    named_paths = list_paths(settings.model, settings.input, settings.images, settings.camera)
    inputs = chain(named_paths, iterate_dataset_files(photos))
    published, made = run_job(job, shard, settings.out, settings.overwrite, inputs)
    return DetectResult(Path(settings.out, DETECTIONS), made["photos"], made["detections"], made["skipped"], published)


def _as_used(photo: Photo, given_boxes: bool) -> Photo:
    """Without the labels that detection ignores, which would be slow to digest."""
    boxes = (replace(label, mask=None, parts={}) for label in photo.annotations if given_boxes)
    return replace(photo, annotations=tuple(boxes))
