"""A set's objects, turned by a Potemkin model, as labelled samples."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.errors import MvdetError
from mvdet.io.photos import photo_header
from mvdet.io.records import Annotation, LazyMask, Photo, PhotoSet, class_key
from mvdet.io.sets import select
from mvdet.io.writers.base import Sample, corner_and_size
from mvdet.pipelines.synthesis.hiding import LEAST_SHOWN, box_masks, hide
from mvdet.pipelines.synthesis.settings import TurnSettings
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.synthesis import Synthesiser, check_source, plan_views, read_source
from mvdet.render.backdrops import Backdrops
from mvdet.render.draws import Draws

log = logging.getLogger(__name__)

VIEWS_AT_ONCE = 8


@dataclass(frozen=True)
class Source:
    """An object, and the views (V, 3) that it is turned to, nearest first; those `flipped` (V,) as mirror images."""

    photo: Photo
    annotation: Annotation
    views: Tensor
    flipped: Tensor

    def only(self, views: slice) -> "Source":
        return replace(self, views=self.views[views], flipped=self.flipped[views])


class VirtualPhotos:
    """Virtual views of the objects of a model's class, on the model's device. Without `backdrops`, in their own photos.

    `sources` lists the objects whose labels allow it, and `skipped` says of each of the others why not.
    """

    def __init__(
        self,
        model: PotemkinModel,
        photos: PhotoSet,
        backdrops: Backdrops | None = None,
        settings: TurnSettings | None = None,
        instances: Sequence[str] | None = None,
    ) -> None:
        self.model, self.settings, self.classes = model, settings or TurnSettings(), tuple(photos.categories)
        self.backdrops = backdrops and backdrops.to(model.bins.device)
        self.sources: list[Source] = []
        self.skipped: list[str] = []
        turned = self._class_to_turn(photos)
        wanted = {label.id for photo in select(photos, [turned], instances).photos for label in photo.annotations}
        objects = [(photo, label) for photo in photos.photos for label in photo.annotations if label.id in wanted]
        whole = [(photo, label) for photo, label in objects if not (label.crowd or label.difficult)]
        if len(whole) < len(objects):
            log.info("%d crowds and difficult objects are not turned", len(objects) - len(whole))
        for photo, label in whole:
            try:
                self.sources.append(self._plan(photo, label))
            except MvdetError as fault:
                self.skipped.append(str(fault))
        if not self.sources:
            raise MvdetError(self.skipped[0] if whole else f"the photos have no {turned} to turn; label some")

    def _class_to_turn(self, photos: PhotoSet) -> str:
        category = self.settings.category or self.model.category
        names = {class_key(name): name for name in photos.categories}
        if found := names.get(class_key(category)):
            return found
        raise MvdetError(
            f"the photos have no class '{category}' to turn; if it has another name there, "
            f"give that, as in turn.category={next(iter(names.values()), 'NAME')}"
        )

    def _plan(self, photo: Photo, label: Annotation) -> Source:
        view, wanted = check_source(self.model, photo, label), None
        if self.settings.views is not None:
            wanted = torch.tensor([[azimuth % 360, up, label.roll or 0] for azimuth, up in self.settings.views])
        views, flipped = plan_views(self.model, view, wanted, self.settings.mirror)
        if not len(views):
            raise MvdetError(
                f"{photo.path}: {label.category} {label.id} cannot be turned from azimuth {view[0]:g} to any of the "
                "views; ask for nearer ones with turn.views, or fit the model with more"
            )
        return Source(photo, label, views, flipped)

    def __call__(self, source: Source, draws: Draws) -> Iterator[Sample]:
        """One sample for each view, made as they are asked for. A photo that cannot be used raises at once."""
        objects = read_source(self.model, source.photo, source.annotation, self.settings.max_side)
        others = [] if self.backdrops else [a for a in source.photo.annotations if a is not source.annotation]
        size = objects.masks.shape[1], objects.masks.shape[2]
        return self._samples(source, Synthesiser(self.model, objects), _Bystanders(source.photo, others, size), draws)

    def _samples(self, source: Source, maker: Synthesiser, others: "_Bystanders", draws: Draws) -> Iterator[Sample]:
        label, names = source.annotation, self.model.part_names if len(self.model.part_names) > 1 else ()
        for views, flipped in zip(source.views.split(VIEWS_AT_ONCE), source.flipped.split(VIEWS_AT_ONCE), strict=True):
            behind = self.backdrops.sample(len(views), others.size, draws) if self.backdrops else None
            made = maker.make(views, flipped, backgrounds=behind)
            pictures, angles = made.pictures.mul(255).add_(0.5).byte().cpu(), views.double().round(decimals=3).tolist()
            for picture, parts, box, view in zip(pictures, made.parts.cpu(), made.boxes.tolist(), angles, strict=True):
                turned = Annotation(
                    label.category,
                    corner_and_size(box),
                    azimuth=view[0] % 360,
                    elevation=view[1],
                    roll=view[2],
                    instance=label.instance,
                    source_annotation_id=label.id,
                )
                shows = box[2] > 0  # a flat object, seen edge-on, does not
                sample = Sample(
                    picture, (turned,) * shows, (parts >= 0).short(), parts.clamp(min=0).short(), (names,) * shows
                )
                yield replace(others.behind(sample), source=source.photo.file_name)


class _Bystanders:
    """A photo's other objects, which stay where they are. Unlabelled, they would be taught as background."""

    def __init__(self, photo: Photo, labels: Sequence[Annotation], size: tuple[int, int]) -> None:
        self.labels, self.size = labels, size
        boxes = torch.tensor([label.bbox for label in labels], dtype=torch.float32).view(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        frame = torch.tensor(size[::-1] * 2)
        self.boxes = (boxes * frame / torch.tensor(photo_header(photo.path)[0] * 2)).clamp(min=0).minimum(frame)
        self.masks = box_masks(self.boxes, size)
        self.parts = torch.zeros_like(self.masks, dtype=torch.int16)
        for index, label in enumerate(labels):
            if label.mask:
                self.masks[index] = self._scaled(label.mask)
            regions = [self._scaled(part) for part in label.parts.values()]
            for number in sorted(range(len(regions)), key=lambda number: -int(regions[number].sum())):
                self.parts[index].masked_fill_(regions[number], number + 1)

    def _scaled(self, mask: LazyMask) -> Tensor:
        return interpolate(torch.tensor(mask()).byte()[None, None], self.size, mode="nearest-exact")[0, 0].bool()

    def behind(self, sample: Sample) -> Sample:
        """The sample of one object, with the labels of what still shows round it."""
        if not self.labels:
            return sample
        objects, parts, annotations, names = sample.objects, sample.parts, sample.annotations, sample.part_names
        boxes, masks, shown = hide(self.boxes, self.masks, objects > 0)
        for label, box, mask, own, share in zip(self.labels, boxes, masks, self.parts, shown.tolist(), strict=True):
            if share == 0:
                continue
            hard = label.difficult or share < LEAST_SHOWN
            visible = None if label.visible is None else label.visible * share
            box = corner_and_size(box.double().round(decimals=2).tolist())
            annotations += (
                replace(label, bbox=box, R=None, t=None, difficult=hard, visible=visible, source_annotation_id=None),
            )
            names += ((None, *label.parts) if label.parts and label.mask else (),)
            if label.mask:
                objects, parts = objects.masked_fill(mask, len(annotations)), own.where(mask, parts)
        return Sample(sample.picture, annotations, objects, parts, names)
