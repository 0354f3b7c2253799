"""`mvdet train method=potemkin`: fit a class's Potemkin model to photos, to meshes or to both."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.errors import MvdetError
from mvdet.evaluation.drawing import PALETTE, contact_sheet
from mvdet.io.mesh_record import Mesh
from mvdet.io.photos import write_picture
from mvdet.io.records import Annotation, Photo, class_key
from mvdet.io.sets import open_set, select
from mvdet.pipelines.facing import write_facing_sheets
from mvdet.pipelines.narrowing import narrowed
from mvdet.pipelines.settings import DataSettings
from mvdet.potemkin.drawing import draw_skeleton
from mvdet.potemkin.examples import Examples, Objects, mesh_examples, part_names_of, photo_example, view_of
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.potemkin.storage import save_potemkin
from mvdet.potemkin.survey import choose_examples, make_bins
from mvdet.potemkin.synthesis import Synthesiser, plan_views

log = logging.getLogger(__name__)

Labelled = tuple[Photo, Annotation]
MESH_VIEWS = [(22.5 * step, elevation, 0.0) for elevation in (0.0, 25.0) for step in range(16)]
"""Where meshes are seen from, unless the settings list views."""


def train_potemkin(
    data: DataSettings,
    settings: PotemkinSettings,
    folder: Path,
    seed: int,
    device: torch.device,
    config: dict[str, Any],
) -> PotemkinModel:
    """Writes the model, `skeleton.png` and `views.png` into `folder`."""
    settings.check()
    category, objects, meshes = _one_class(data, seed, folder)
    examples, bins = gather_examples(objects, meshes, settings)
    model = fit_potemkin(examples.to(device), settings, category, seed, bins)
    save_potemkin(model, folder, config)
    draw_skeleton(model, folder / "skeleton.png")
    write_picture(folder / "views.png", _sheet(model, examples.to(device)))
    return model


def gather_examples(
    objects: Sequence[Labelled], meshes: Sequence[Mesh], settings: PotemkinSettings
) -> tuple[Examples, Tensor]:
    """The examples for `fit_potemkin`, and its bins, from one class's labelled objects and meshes.

    An object that cannot be used is named in a warning; if none can, and there is no mesh, the first raises.
    """
    faults: list[MvdetError] = []
    usable, views = [], []
    for photo, annotation in objects:
        try:
            views.append(view_of(photo, annotation))
            usable.append((photo, annotation))
        except MvdetError as fault:
            faults.append(fault)
    if not usable and not meshes:
        raise faults[0] if faults else MvdetError("there is nothing to fit: give labelled objects or meshes")
    bins = make_bins(torch.tensor(MESH_VIEWS if meshes else views, dtype=torch.float32), settings)
    labels = [annotation for _, annotation in usable]
    names, groups = part_names_of(labels), []
    has_parts, instances = [bool(label.parts) for label in labels], [label.instance for label in labels]
    for number in choose_examples(
        torch.tensor(views).float().view(-1, 3), has_parts, instances, bins, settings.exemplars
    ):
        try:
            groups.append(photo_example(*usable[number], names))
        except MvdetError as fault:
            faults.append(fault)
    if meshes:
        # Meshes go first: they show one instance from every side, which few photos do.
        spread = meshes[:: max(1, len(meshes) // settings.exemplars)][: max(1, settings.exemplars - bool(groups) * 4)]
        groups.insert(0, mesh_examples(spread, bins, labelled=not names))
    if not groups:
        path = usable[0][0].path
        raise faults[0] if faults else MvdetError(f"{path}: no photo is near a view of potemkin_fit.views; list theirs")
    for reason in faults[:5]:
        log.warning("Left out: %s", reason)
    if faults[5:]:
        log.warning("Left out: %d more objects", len(faults) - 5)
    return Examples.join(groups), bins


def _one_class(data: DataSettings, seed: int, folder: Path) -> tuple[str, list[Labelled], Sequence[Mesh]]:
    if data.photos is None and data.cad is None:
        raise MvdetError("method=potemkin needs outlined photos or meshes: give data.photos=SET or data.cad=FOLDER")
    objects: list[Labelled] = []
    meshes: Sequence[Mesh] = ()
    if data.photos is not None:
        labelled = select(open_set(data.photos, data.split, data.images), data.classes, data.instances)
        photos = narrowed(labelled, data, seed).photos
        objects = [(p, a) for p in photos for a in p.annotations if not a.crowd and not a.difficult]
        if not objects:
            raise MvdetError(f"{data.photos}: has no object to fit on, bar crowds and difficult ones; label some")
    names = {class_key(annotation.category): annotation.category for _, annotation in objects}
    if data.cad is not None and len(names) <= 1:
        catalogue = data.catalogue()
        write_facing_sheets(catalogue, folder)
        wanted = [n for n, name in enumerate(catalogue.names) if class_key(name) in names or len(catalogue.names) == 1]
        if names and not wanted:
            raise MvdetError(f"{data.cad}: has no class '{objects[0][1].category}'; give the folder of its meshes")
        names = names or {name: name for name in catalogue.names}
        meshes = [m for m, n in zip(catalogue.meshes, catalogue.shapes.labels.tolist(), strict=True) if n in wanted]
    if len(names) > 1:
        choices = sorted(names.values())
        raise MvdetError(
            f"{data.photos or data.cad}: a Potemkin model is of one class, and there are {len(choices)} "
            f"({', '.join(choices[:20])}); choose one, as in data.classes=[{choices[0]}]"
        )
    return next(iter(names.values())), objects, meshes


def _sheet(model: PotemkinModel, examples: Examples, rows: int = 8, turns: int = 6, side: int = 160) -> Tensor:
    """A row for each of a few examples: itself, its parts, and its nearest virtual views."""
    pictures, captions = [], []
    for example in torch.linspace(0, len(examples) - 1, min(rows, len(examples))).long().tolist():
        maker = Synthesiser(model, _uncropped(examples[[example]], side))
        own = maker.objects.views
        views, flipped = (values[:turns] for values in plan_views(model, own[0], mirror=False))
        views, flipped = torch.cat([own, views]), torch.cat([flipped.new_zeros(1), flipped])
        made = maker.make(views, flipped, backgrounds=own.new_ones(1, 3, side, side), size=(side, side))
        tints = own.new_tensor(PALETTE)[made.parts[0].long() % len(PALETTE)].permute(2, 0, 1) / 255
        first, blanks = made.pictures[0], turns + 1 - len(views)
        pictures += [
            first,
            first.lerp(tints, 0.6 * made.alpha[0]),
            *made.pictures[1:],
            *[torch.ones_like(first)] * blanks,
        ]
        angles = [f"{azimuth:.0f}°, {elevation:.0f}°" for azimuth, elevation, _ in views.tolist()]
        captions += [f"real: {angles[0]}", "parts", *angles[1:], *[""] * blanks]
    return contact_sheet(torch.stack(pictures), captions, turns + 2)


def _uncropped(example: Examples, side: int) -> Objects:
    """A crop, stretched back to its true shape."""
    size = (side * example.halves[0] / example.halves.max()).flip(0).clamp(min=8).int().tolist()
    pictures, masks = (interpolate(x, size, mode="bilinear") for x in (example.pictures, example.masks[:, None]))
    views = example.views * example.views.new_tensor([1, 1, 0])
    return Objects(pictures, masks[:, 0] > 0.5, views)
