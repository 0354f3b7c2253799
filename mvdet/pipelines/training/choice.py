"""Which classes, photos and meshes a run trains and validates on."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from mvdet.errors import MvdetError
from mvdet.io.meshes import find_meshes
from mvdet.io.photos import read_photo
from mvdet.io.records import Annotation, Photo, PhotoSet, class_key
from mvdet.io.sets import open_set, select
from mvdet.io.skipping import skip
from mvdet.pipelines.settings import DataSettings
from mvdet.render.catalogue import Catalogue
from mvdet.render.draws import Draws

log = logging.getLogger(__name__)

NEAR_AZIMUTH = 20
SPARE_ONE_IN = 10
FEWEST_TO_SPARE = 20


@dataclass(frozen=True)
class Choice:
    classes: tuple[str, ...]
    """Those of the catalogue come first."""
    catalogue: Catalogue | None
    photos: tuple[Photo, ...] = ()
    """Labelled with these classes alone, spelled as here."""
    validation: tuple[Photo, ...] = ()
    unlabelled: tuple[Photo, ...] = ()
    """Once they are model-labelled."""


def choose(data: DataSettings, held_out: int, seed: int) -> Choice:
    if data.photos is None:
        if data.cad is None:
            raise MvdetError("there is nothing to train on: give data.cad=FOLDER, data.photos=SET or both")
        for key in ("shots", "validation", "azimuths"):
            if getattr(data, key) is not None:
                raise MvdetError(f"data.{key} chooses among labelled photos: give data.photos=SET")
        meshes = data.catalogue()
        return Choice(meshes.names, meshes)
    labelled = open_set(data.photos, data.split, data.images)
    catalogue, classes = _classes(data, labelled)
    photos = _near_azimuths(_of_classes(labelled, classes, data.instances), data.azimuths)
    chosen, spare = _draw(photos, classes, data.shots, Draws(seed))
    if data.validation is not None:
        validation = _of_classes(open_set(data.photos, data.validation, data.images), classes, None)
        used = {photo.path for photo in chosen}
        if shared := [photo for photo in validation if photo.path in used]:
            raise MvdetError(
                f"{shared[0].path} is in data.validation and in training too: name a data.split without it"
            )
    elif spare:
        validation = spare[:held_out]
    else:
        chosen, validation = _hold_out(chosen, held_out, Draws(seed))
    chosen, validation = _readable(chosen), _readable(validation)
    counts = {name: sum(len(_examples(photo, name)) for photo in chosen) for name in classes}
    if empty := [name for name in classes[len(catalogue.names) if catalogue else 0 :] if not counts[name]]:
        raise MvdetError(f"{data.photos}: has no {empty[0]} to train on; label some, or leave it out of data.classes")
    log.info("Photos: %d, with %s", len(chosen), ", ".join(f"{name} ({n})" for name, n in counts.items()))
    return Choice(classes, catalogue, tuple(chosen), tuple(validation))


def _classes(data: DataSettings, labelled: PhotoSet) -> tuple[Catalogue | None, tuple[str, ...]]:
    """`data.classes`, else the meshes', else the photos'."""
    seen = {class_key(a.category) for photo in labelled.photos for a in photo.annotations if _is_example(a)}
    own = [name for name in labelled.categories if class_key(name) in seen]
    if not own:
        raise MvdetError(f"{data.photos}: has no object to train on, bar crowds and difficult ones; label some")
    modelled = set(map(class_key, find_meshes(data.cad, data.name))) if data.cad else set()
    wanted = {class_key(name): name.strip() for name in data.classes or ()}
    with_meshes = [name for key, name in wanted.items() if key in modelled]
    if data.cad and wanted and not with_meshes:
        raise MvdetError(f"{data.cad}: has none of data.classes; name its folders as the classes, or give data.name")
    catalogue = replace(data, classes=with_meshes or None).catalogue() if data.cad else None
    others = [name for key, name in wanted.items() if key not in modelled]
    classes = (*catalogue.names, *others) if catalogue else tuple(others or own)
    if not seen & set(map(class_key, classes)):
        raise MvdetError(
            f"{data.photos}: has no {' or '.join(classes[:5])}; its classes are {', '.join(own[:30])}: use those names"
        )
    return catalogue, classes


def _of_classes(labelled: PhotoSet, classes: Sequence[str], instances: Sequence[str] | None) -> list[Photo]:
    known = set(map(class_key, labelled.categories))
    return list(select(labelled, [name for name in classes if class_key(name) in known], instances).photos)


def _readable(photos: list[Photo]) -> list[Photo]:
    """Decoded now, so that a damaged photo cannot end the run when its turn comes."""

    def fault(photo: Photo) -> MvdetError | None:
        try:
            read_photo(photo.path)
        except MvdetError as error:
            return error
        return None

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        faults = list(pool.map(fault, photos))
    if photos and all(faults):
        raise MvdetError(str(faults[0]))
    for error in filter(None, faults):
        skip(error)
    return [photo for photo, error in zip(photos, faults, strict=True) if error is None]


def _near_azimuths(photos: list[Photo], azimuths: Sequence[float] | None) -> list[Photo]:
    """Objects in other views become difficult, so that they are neither examples nor background."""
    if azimuths is None:
        return photos

    def marked(label: Annotation) -> Annotation:
        gaps = [] if label.azimuth is None else [abs((label.azimuth - one + 180) % 360 - 180) for one in azimuths]
        return label if min(gaps, default=180) <= NEAR_AZIMUTH else replace(label, difficult=True)

    return [replace(photo, annotations=tuple(map(marked, photo.annotations))) for photo in photos]


def _draw(
    photos: list[Photo], classes: Sequence[str], shots: int | None, draws: Draws
) -> tuple[list[Photo], list[Photo]]:
    """The photos drawn, and in random order the others that show a class."""
    if shots is None:
        return photos, []
    if shots < 1:
        raise MvdetError(f"data.shots={shots} draws no photo: give 1 or more")
    shuffled = _shuffled(photos, draws)
    drawn: set[int] = set()
    for name in classes:
        showing = [photo.id for photo in shuffled if _examples(photo, name) and photo.id not in drawn]
        if len(showing) < shots:
            log.warning("Only %d photos are left to draw for %s", len(showing), name)
        drawn.update(showing[:shots])
    spare = [photo for photo in shuffled if photo.id not in drawn and any(map(_is_example, photo.annotations))]
    return [photo for photo in photos if photo.id in drawn], spare


def _hold_out(photos: list[Photo], most: int, draws: Draws) -> tuple[list[Photo], list[Photo]]:
    """A tenth of the photos, taken only from those whose every class can spare some."""
    counts: dict[str, int] = {}
    for photo in photos:
        for name in {label.category for label in photo.annotations if _is_example(label)}:
            counts[name] = counts.get(name, 0) + 1
    common = [
        photo
        for photo in _shuffled(photos, draws)
        if photo.annotations and all(counts.get(label.category, 0) >= FEWEST_TO_SPARE for label in photo.annotations)
    ]
    held = common[: min(len(common) // SPARE_ONE_IN, most)]
    ids = {photo.id for photo in held}
    return [photo for photo in photos if photo.id not in ids], held


def _shuffled(photos: list[Photo], draws: Draws) -> list[Photo]:
    return [photos[index] for index in torch.randperm(len(photos), generator=draws.generator).tolist()]


def _is_example(label: Annotation) -> bool:
    return not (label.difficult or label.crowd)


def _examples(photo: Photo, name: str) -> list[Annotation]:
    return [label for label in photo.annotations if label.category == name and _is_example(label)]
