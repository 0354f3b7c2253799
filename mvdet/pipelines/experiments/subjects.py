"""What sections 6.4 and 6.5 are run on: each view's real and virtual cutouts, in folds of physical objects."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from mvdet.detectors.kfan.edges import CELL
from mvdet.errors import MvdetError
from mvdet.io.sets import open_set, select
from mvdet.pipelines.experiments.cutouts import Cutout
from mvdet.pipelines.train_potemkin import Labelled, gather_examples
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.potemkin.bins import turn_between
from mvdet.potemkin.examples import Objects, read_object, view_of
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.synthesis import Synthesiser, plan_views
from mvdet.render.draws import Draws

log = logging.getLogger(__name__)

REAL_ONLY = "no virtual photos"
CONDITIONS: dict[str, tuple[bool, dict[str, Any]]] = {
    "one global transform": (False, {"variant": "global", "blend": None}),
    "basic, labelled parts": (True, {"variant": "basic", "blend": None, "steps": 0}),
    "multi-primitive, labelled parts": (True, {"variant": "multi", "blend": False}),
    "multi-primitive, found parts": (False, {"variant": "multi"}),
}
"""How virtual photos are made: whether from part labels, and with which `PotemkinSettings`."""
MODELLED = 16
"""Physical objects are set aside for the Potemkin models until they have this many photos, or a third of all."""
SIDE = 256


@dataclass(frozen=True)
class Subjects:
    real: list[list[Cutout]]
    """For each view."""
    virtual: dict[str, list[list[Cutout]]]
    """For each condition and view, made from the photos of other views."""
    owners: list[int]
    """The physical object in each real photo."""

    def folds(self, count: int, seed: int) -> Iterator[tuple[set[int], set[int]]]:
        """The photos to train on, and those to test on. No physical object is in both."""
        order = torch.randperm(max(self.owners) + 1, generator=Draws(seed).generator).tolist()
        parts = min(max(count, 2), len(order))
        for fold in range(min(count, parts)):
            tested = {photo for photo, owner in enumerate(self.owners) if owner in order[fold::parts]}
            yield set(range(len(self.owners))) - tested, tested


def among(cutouts: Sequence[Cutout], photos: set[int], draws: Draws) -> list[Cutout]:
    """Those that come from the given photos, the least turned first, and else shuffled."""
    kept = [cutout for cutout in cutouts if cutout.source in photos]
    shuffled = [kept[index] for index in torch.randperm(len(kept), generator=draws.generator).tolist()]
    return sorted(shuffled, key=lambda cutout: round(cutout.turn))


def load_subjects(settings: TrainSettings, device: torch.device, turn_all: bool) -> Subjects:
    """Photos that lie in none of the study's views are turned too if `turn_all`."""
    modelled, groups = _physical_objects(settings)
    photos = [pair for group in groups for pair in group]
    targets = torch.tensor([(azimuth, settings.study.elevation, 0) for azimuth in settings.study.azimuths])
    turns = turn_between(torch.tensor([view_of(*pair) for pair in photos])[:, None], targets)
    own = turns <= settings.potemkin_fit.merge
    if not own.any(0).all():
        raise MvdetError(f"no photo has the azimuth {targets[~own.any(0)][0, 0]:g}: list their views in study.azimuths")
    in_range = (turns >= settings.study.least_turn) & (turns <= settings.potemkin_fit.max_turn)
    turned = ~own & in_range & (own.any(1, keepdim=True) | turn_all)
    side, read = settings.kfan.side * CELL, (own | turned).any(1).nonzero()[:, 0].tolist()

    def objects(photo: int, part_names: Sequence[str] = ()) -> Objects:
        return read_object(*photos[photo], part_names, SIDE, close=True).to(device)

    real: list[list[Cutout]] = [[] for _ in targets]
    for photo, view in own.nonzero().tolist():
        one = objects(photo)
        real[view].append(Cutout.of(one.pictures[0] * one.masks, one.masks.float(), side, photo))
    virtual: dict[str, list[list[Cutout]]] = {}
    for name, model in _models(modelled, settings, device):
        virtual[name] = [[] for _ in targets]
        for photo in (photo for photo in read if turned[photo].any()):
            one = objects(photo, model.part_names)
            views, flipped = plan_views(model, one.views[0], targets[turned[photo]], mirror=False)
            if len(views):
                black = views.new_zeros(1, 3, SIDE, SIDE)
                made = Synthesiser(model, one).make(views, flipped, backgrounds=black, size=(SIDE, SIDE))
                numbers = turn_between(views.cpu()[:, None], targets).argmin(1).tolist()
                for view, colour, alpha in zip(numbers, made.pictures, made.alpha, strict=True):
                    virtual[name][view].append(Cutout.of(colour, alpha, side, photo, float(turns[photo, view])))
    return Subjects(real, virtual, [owner for owner, group in enumerate(groups) for _ in group])


def _physical_objects(settings: TrainSettings) -> tuple[list[Labelled], list[list[Labelled]]]:
    """The photos that the Potemkin models are fitted on, and those of each other physical object."""
    data, study = settings.data, settings.study
    if data.photos is None:
        raise MvdetError("this experiment needs photos with outlines and viewpoints: give data.photos=SET")
    by_instance: dict[object, list[Labelled]] = defaultdict(list)
    for photo in select(open_set(data.photos, data.split, data.images), data.classes, data.instances).photos:
        for label in photo.annotations:
            known = label.azimuth is not None and (label.mask or label.parts) and not (label.crowd or label.difficult)
            if known and abs((label.elevation or 0) - study.elevation) <= settings.potemkin_fit.merge:
                by_instance[label.instance or photo.id].append((photo, label))
    groups = sorted(by_instance.values(), key=lambda group: (-sum(bool(a.parts) for _, a in group), -len(group)))
    if len(groups) < 3 or len({label.category for group in groups for _, label in group}) > 1:
        raise MvdetError(
            f"{data.photos}: this experiment needs three or more physical objects of one class, with outlines and "
            "viewpoints; label more, or check data.classes and study.elevation"
        )
    modelled, wanted = groups.pop(0), min(MODELLED, sum(map(len, by_instance.values())) // 3)
    while len(modelled) < wanted and len(groups) > 2:
        modelled += groups.pop(0)
    return modelled, groups


def _models(
    photos: list[Labelled], settings: TrainSettings, device: torch.device
) -> Iterator[tuple[str, PotemkinModel]]:
    for name, (labelled, keys) in CONDITIONS.items():
        if labelled and not any(label.parts for _, label in photos):
            log.warning("Left out, as no photo has part labels: %s", name)
            continue
        # No model mirrors, since the real photos are not mirrored either, and all turn the same photos.
        fit = replace(settings.potemkin_fit, symmetric=False, min_quality=0, **keys)
        examples, bins = gather_examples(photos, [], fit)
        if not labelled:
            examples = replace(examples, parts=torch.full_like(examples.parts, -1), part_names=())
        yield name, fit_potemkin(examples.to(device), fit, photos[0][1].category, settings.seed, bins)
