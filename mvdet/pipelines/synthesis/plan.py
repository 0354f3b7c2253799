"""A run as numbered batches, each of which depends on nothing but its number."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mvdet import __version__
from mvdet.errors import MvdetError
from mvdet.io.records import class_key
from mvdet.io.sets import open_set, select
from mvdet.io.skipping import noting_skips, skip
from mvdet.io.writers.base import EncodedSample, Sample, Writer
from mvdet.io.writers.bop import BopWriter
from mvdet.io.writers.coco import CocoWriter
from mvdet.io.writers.voc import VocWriter
from mvdet.io.writers.yolo import YoloSegmentWriter, YoloWriter
from mvdet.pipelines.fingerprint import fingerprint
from mvdet.pipelines.narrowing import narrowed
from mvdet.pipelines.synthesis.bop_models import bop_models
from mvdet.pipelines.synthesis.cad_scenes import CadScenes
from mvdet.pipelines.synthesis.download import download_scenes
from mvdet.pipelines.synthesis.settings import SCENES, SynthSettings
from mvdet.pipelines.synthesis.sizing import choose_batch_size
from mvdet.pipelines.synthesis.virtual_photos import Source, VirtualPhotos
from mvdet.potemkin.storage import load_potemkin
from mvdet.render.backdrops import Backdrops
from mvdet.render.catalogue import Catalogue
from mvdet.render.draws import Draws
from mvdet.render.scenes import Scenes

WRITERS = {"coco": CocoWriter, "yolo": YoloWriter, "yolo-seg": YoloSegmentWriter, "voc": VocWriter}


@dataclass(frozen=True)
class SynthesisBatch:
    index: int
    samples: Iterable[tuple[str, EncodedSample]] = ()
    """With the stems of their files. Iterating does the encoding, on the host, and is safe on any thread."""
    skipped: tuple[str, ...] = ()


class Plan:
    """Loads what the settings name. The scenes come first, a few to a batch; then one batch for each turned object."""

    def __init__(self, settings: SynthSettings, catalogue: Catalogue | None, device: torch.device) -> None:
        data = settings.data
        self.settings = settings
        self.device = device
        self.batch_size = choose_batch_size(settings, device)
        if catalogue is None and data.cad is None and data.photos is None:
            raise MvdetError("synth needs meshes or photos: give data.cad=FOLDER, or model=MODEL and data.photos=SET")
        with noting_skips() as self.skipped:
            backdrops = Backdrops.from_photos(data.backgrounds, settings.seed) if data.backgrounds else None
        if catalogue is None and data.cad is not None:
            catalogue = data.catalogue()
        recipe = replace(settings, out="", overwrite=False, shard=None, shards=None, device=device.type)
        recipe = replace(recipe, batch=self.batch_size)
        depends_on = [__version__, recipe, catalogue, backdrops and vars(backdrops)]
        self.classes, self.scene_batches = list(catalogue.names if catalogue else ()), 0
        self.sources: list[Source] = []
        if settings.model is not None and data.photos is not None:
            model = load_potemkin(settings.model, device)
            photos = narrowed(select(open_set(data.photos, data.split, data.images), data.classes), data, settings.seed)
            spellings = {class_key(name): name for name in self.classes}
            photos = select(photos, [spellings.get(class_key(name), name) for name in photos.categories])
            behind = None if settings.turn.own_background else backdrops
            self.virtual = VirtualPhotos(model, photos, behind, settings.turn, data.instances)
            self.classes += [name for name in photos.categories if name not in self.classes]
            self.sources = _shared_out(self.virtual.sources, settings.count)
            self.skipped += map(skip, self.virtual.skipped)
            depends_on += [sorted(model.state_dict().items()), model.part_names, model.symmetric, photos]
        if catalogue is not None:
            backdrops = backdrops or Backdrops.generated(seed=settings.seed)
            # BOP's poses and models have no way to express a stretch.
            scene = replace(settings.scene, stretch=0) if settings.format == "bop" else settings.scene
            self.scenes = CadScenes(catalogue, backdrops, scene, settings.views, device, settings.renderer)
            self.scene_batches = -(-(settings.count or SCENES) // self.batch_size)
        self.bop_models = bop_models(catalogue, settings) if catalogue is not None and settings.format == "bop" else []
        self.batches, self.key = self.scene_batches + len(self.sources), fingerprint(depends_on)

    def create_writer(self, directory: Path) -> Writer:
        if self.bop_models:
            return BopWriter(directory, self.classes, self.settings.quality, self.bop_models)
        return WRITERS[self.settings.format](directory, self.classes, self.settings.quality)

    def render_scenes(self, index: int) -> Scenes:
        """Render the batch `index`. The last batch is whole too, so that a larger count begins with the same scenes."""
        draws = Draws(self.settings.seed, index)
        with_depth = self.settings.format == "bop"
        return self.scenes.maker(self.batch_size, self.scenes.scene, draws, with_xyz=False, with_depth=with_depth)

    def download_scenes(self, index: int, scenes: Scenes, writer: Writer) -> SynthesisBatch:
        """Copy to the host what `writer` needs of the `scenes` of batch `index`."""
        samples = download_scenes(self.scenes, scenes, writer, with_parts=self.settings.parts)
        names = map("{:06d}".format, range(index * self.batch_size, self.settings.count or SCENES))
        return SynthesisBatch(index=index, samples=zip(names, samples, strict=False))

    def render_views(self, index: int) -> SynthesisBatch:
        """Render the virtual views of batch `index`: on the CPU as they are written, and on a GPU before returning."""
        source_index = index - self.scene_batches
        views: Iterable[Sample]
        try:
            views = self.virtual(self.sources[source_index], Draws(self.settings.seed, index))
        except MvdetError as error:
            return SynthesisBatch(index=index, skipped=(str(error),))
        if self.device.type != "cpu":
            views = list(views)
        samples = ((f"virtual-{source_index:06d}-{k:03d}", self._encode_view(view)) for k, view in enumerate(views))
        return SynthesisBatch(index=index, samples=samples)

    def _encode_view(self, sample: Sample) -> EncodedSample:
        if not self.settings.parts:
            sample = replace(sample, part_names=((),) * len(sample.annotations))
        return EncodedSample.from_sample(sample)


def _shared_out(sources: list[Source], count: int | None) -> list[Source]:
    """`count` views in all, as far as there are so many: every object's nearest, then its next, and so on."""
    if count is None:
        return sources
    have = torch.tensor([len(source.views) for source in sources])
    # Within a round, the golden ratio spreads a partial one over the whole set.
    order = torch.cat([torch.arange(n).double() + index * 0.6180339887 % 1 for index, n in enumerate(have.tolist())])
    quotas = torch.repeat_interleave(have)[order.argsort(stable=True)[:count]].bincount(minlength=len(sources))
    return [source.only(slice(quota)) for source, quota in zip(sources, quotas.tolist(), strict=True) if quota]
