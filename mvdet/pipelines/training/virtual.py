"""Virtual views of the training photos, as shots."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from tqdm import tqdm

from mvdet.detectors.data.photos import make_shot
from mvdet.detectors.data.shots import Shot
from mvdet.errors import MvdetError
from mvdet.io.photos import photo_header
from mvdet.io.records import Annotation, Photo, PhotoSet, class_key
from mvdet.io.writers.base import Sample
from mvdet.pipelines.synthesis.settings import TurnSettings
from mvdet.pipelines.synthesis.virtual_photos import Source, VirtualPhotos
from mvdet.pipelines.train_potemkin import gather_examples
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.pipelines.training.choice import Choice
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.storage import load_potemkin
from mvdet.render.draws import Draws

log = logging.getLogger(__name__)

MOST_SHOTS = 1000
MOST_RISE = 15
"""Degrees. From much higher, a view is mostly of a top that the photo has no pixels for."""
LEAST_SIDE = 40
EDGE = 2
"""An object this many pixels from its photo's edge is taken to be cut by it, and would turn as a stump."""


def virtual_shots(choice: Choice, settings: TrainSettings, device: torch.device) -> list[Shot]:
    """Each turned object stays in its own photo."""
    photos = PhotoSet(choice.photos, {name: number for number, name in enumerate(choice.classes, 1)})
    draws, shots = Draws(settings.seed), []
    faults: list[str] = []
    planned: list[tuple[VirtualPhotos, Source]] = []
    for model in _models(choice, settings, device, faults):
        try:
            turner = VirtualPhotos(model, photos, settings=TurnSettings(mirror=False))
        except MvdetError as fault:
            faults.append(str(fault))
            continue
        planned += [(turner, source) for source in turner.sources if _is_whole(source.photo, source.annotation)]
    each = settings.mix.views_per_object
    chosen = torch.randperm(len(planned), generator=draws.generator)[: MOST_SHOTS // max(each, 1)].tolist()
    for turner, source in tqdm([planned[number] for number in chosen], "Turning", unit="object", disable=None):
        rise = (source.views[:, 1].cpu() - (source.annotation.elevation or 0)).abs()
        level = (rise <= rise.min() + MOST_RISE).nonzero()[:, 0]
        some = level[torch.randperm(len(level), generator=draws.generator)[:each]].to(source.views.device)
        try:
            samples = turner(replace(source, views=source.views[some], flipped=source.flipped[some]), draws)
            shots += [_shot(sample, choice.classes) for sample in samples]
        except MvdetError as fault:
            faults.append(str(fault))
    if not shots:
        cause = faults[0] if faults else f"each is cut by its photo's edge, or under {LEAST_SIDE} pixels"
        raise MvdetError(f"no object can be turned, so train with virtual=false: {cause}")
    for reason in faults[:5]:
        log.warning("Not turned: %s", reason)
    log.info("Virtual views: %d, of %d objects", len(shots), len(chosen))
    return shots


def _models(
    choice: Choice, settings: TrainSettings, device: torch.device, faults: list[str]
) -> Iterator[PotemkinModel]:
    """The one that is given, else one for each class: from its meshes, else from its photos."""
    if settings.potemkin:
        model = load_potemkin(settings.potemkin, device)
        if class_key(model.category) not in map(class_key, choice.classes):
            raise MvdetError(f"{settings.potemkin}: turns only '{model.category}', which is not among the classes")
        yield model
        return
    settings.potemkin_fit.check()
    catalogue = choice.catalogue
    members = list(zip(catalogue.meshes, catalogue.shapes.labels.tolist(), strict=True)) if catalogue else []
    for label, name in enumerate(choice.classes):
        objects = [(p, a) for p in choice.photos for a in p.annotations if a.category == name and _is_whole(p, a)]
        meshes = [mesh for mesh, number in members if number == label]
        if not objects:
            continue
        try:
            examples, bins = gather_examples([] if meshes else objects, meshes, settings.potemkin_fit)
            yield fit_potemkin(examples.to(device), settings.potemkin_fit, name, settings.seed, bins)
        except MvdetError as fault:
            faults.append(f"{name}: {fault}")


def _is_whole(photo: Photo, label: Annotation) -> bool:
    (x, y, width, height), size = label.bbox, photo_header(photo.path)[0]
    clear = min(x, y, size[0] - x - width, size[1] - y - height) > EDGE
    return clear and max(width, height) >= LEAST_SIDE and not (label.difficult or label.crowd)


def _shot(sample: Sample, classes: Sequence[str]) -> Shot:
    labels = [a if a.source_annotation_id is not None else replace(a, difficult=True) for a in sample.annotations]
    return make_shot(sample.picture, labels, [sample.objects == n for n in range(1, len(labels) + 1)], classes)
