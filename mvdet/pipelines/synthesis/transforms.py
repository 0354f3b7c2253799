"""Batch transforms that add rendered objects to a training batch, or turn its own, on the batch's device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torchvision import tv_tensors

from mvdet.errors import MvdetError
from mvdet.geometry.boxes import box_area, box_of_mask, box_size
from mvdet.geometry.viewpoint import pose_to_view
from mvdet.io.records import class_key
from mvdet.pipelines.synthesis.cad_scenes import CadScenes
from mvdet.pipelines.synthesis.hiding import LEAST_SHOWN, box_masks, hide
from mvdet.pipelines.synthesis.targets import Target, make_target
from mvdet.potemkin.examples import MIN_SIDE, Objects
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.synthesis import Synthesiser, plan_views
from mvdet.render.draws import Draws

Pictures = Tensor | Sequence[Tensor]
_PER_OBJECT = ("boxes", "labels", "masks", "views", "area", "iscrowd")


class _BatchTransform(ABC):
    """Draws from torch's global generator, as torchvision's transforms do. The inputs are left as they are."""

    def __init__(self, chance: float) -> None:
        self.chance = chance

    @torch.no_grad()
    def __call__(self, pictures: Pictures, targets: Sequence[Target]) -> tuple[Pictures, list[Target]]:
        """Float pictures (B, 3, H, W), or a list of any sizes, and their targets, with boxes as corners."""
        if not all(picture.is_floating_point() and picture.shape[:-2] == (3,) for picture in pictures):
            raise MvdetError("a batch transform takes RGB floats (3, H, W) in 0..1: convert the pictures first")
        draws = Draws(int(torch.randint(2**62, ())))
        chosen = draws.chance(self.chance, len(pictures)).nonzero()[:, 0].tolist()
        results, labels = list(pictures), list(targets)
        for shape in sorted({pictures[index].shape for index in chosen}):
            rows = [index for index in chosen if pictures[index].shape == shape]
            batch = torch.stack([pictures[row] for row in rows]).float()
            for row, picture, target in zip(
                rows, *self._change(batch, [targets[row] for row in rows], draws), strict=True
            ):
                results[row], labels[row] = picture.to(pictures[row].dtype), target
        if isinstance(pictures, Tensor):
            return torch.stack(results) if chosen else pictures, labels
        return results, labels

    @abstractmethod
    def _change(self, pictures: Tensor, targets: list[Target], draws: Draws) -> tuple[Tensor, list[Target]]:
        """Pictures (B, 3, H, W), which it may write into, and their new targets."""


class AddObjects(_BatchTransform):
    """Renders a scene over each picture, by `chance`. Label k is `classes[k - 1]`; left out, the catalogue's."""

    def __init__(self, scenes: CadScenes, classes: Sequence[str] | None = None, chance: float = 0.5) -> None:
        super().__init__(chance)
        labels = {class_key(name): label for label, name in enumerate(classes or scenes.classes, 1)}
        if missing := [name for name in scenes.classes if class_key(name) not in labels]:
            raise MvdetError(f"the meshes' class '{missing[0]}' has no label: add it to classes")
        self.scenes = scenes
        self.labels = torch.tensor([labels[class_key(name)] for name in scenes.classes], device=scenes.maker.device)

    def _change(self, pictures: Tensor, targets: list[Target], draws: Draws) -> tuple[Tensor, list[Target]]:
        count, _, height, width = pictures.shape
        # Cut-outs and borders would hide the pictures' own objects without a trace in the labels.
        settings = replace(self.scenes.scene, width=width, height=height, occluders=0, halved=0, borders=0)
        scenes = self.scenes.maker(count, settings, draws, pictures, with_xyz=False)
        layout, difficult = scenes.layout, self.scenes.difficult(scenes)
        views, changed = pose_to_view(layout.rotation, layout.translation), []
        for row, (target, labelled) in enumerate(zip(targets, scenes.labelled, strict=True)):
            slots = labelled.nonzero()[:, 0]
            masks, labels = scenes.slots[row] == slots[:, None, None], self.labels[layout.labels[row, slots]]
            added = make_target(scenes.boxes[row, slots], labels, masks, views[row, slots], difficult[row, slots])
            changed.append(_overlaid(target, added, scenes.slots[row] >= 0))
        return scenes.images, changed


class TurnObjects(_BatchTransform):
    """Turns one object of class `label` in each picture, by `chance`. The targets need `masks` and `views` (N, 3)."""

    def __init__(self, model: PotemkinModel, label: int = 1, chance: float = 0.5, mirror: bool = True) -> None:
        super().__init__(chance)
        self.model, self.label, self.mirror = model, label, mirror

    def _change(self, pictures: Tensor, targets: list[Target], draws: Draws) -> tuple[Tensor, list[Target]]:
        picks = {row: pick for row, target in enumerate(targets) if (pick := self._pick(target, draws))}
        if not picks:
            return pictures, targets
        rows, (numbers, views, flipped) = list(picks), zip(*picks.values(), strict=True)
        masks, own_views = (
            torch.stack([targets[row][key][number] for row, number in zip(rows, numbers, strict=True)])
            for key in ("masks", "views")
        )
        maker = Synthesiser(self.model, Objects(pictures[rows], masks.bool(), own_views.float()))
        made = maker.make(torch.stack(views), torch.stack(flipped), torch.arange(len(rows), device=pictures.device))
        pictures[rows] = made.pictures
        for row, number, box, mask, view in zip(rows, numbers, made.boxes, made.masks, made.views, strict=True):
            label = targets[row]["labels"][number, None]
            turned = make_target(box[None], label, mask[None], view[None], torch.zeros_like(label))
            targets[row] = _overlaid(targets[row], turned, mask, without=number)
        return pictures, targets

    def _pick(self, target: Target, draws: Draws) -> tuple[int, Tensor, Tensor] | None:
        """An object that can be turned, a view (3,) for it, and whether that is a mirror image."""
        if not {"masks", "views"} <= target.keys():
            raise MvdetError("TurnObjects needs each target's masks (N, H, W) and views (N, 3), with NaN for unknown")
        extent = box_size(box_of_mask(target["masks"].bool()))
        usable = (target["labels"] == self.label) & target["views"].isfinite().all(1) & (target.get("iscrowd", 0) == 0)
        numbers = (usable & (extent.amax(1) >= MIN_SIDE) & (extent.amin(1) >= 3)).nonzero()[:, 0].tolist()
        if not numbers:
            return None
        number = numbers[int(draws.integers(len(numbers)))]
        views, flipped = plan_views(self.model, target["views"][number], mirror=self.mirror)
        if not len(views):
            return None
        choice = int(draws.integers(len(views)))
        return number, views[choice], flipped[choice]


def _overlaid(target: Target, added: Target, cover: Tensor, without: int | None = None) -> Target:
    """What is left of the target's objects outside `cover` (H, W), then the added ones. It keeps its own keys."""
    boxes = target["boxes"].as_subclass(Tensor).float()
    filled = box_masks(boxes, (cover.shape[0], cover.shape[1]))
    masks = target.get("masks", filled).bool()
    # An object that is only a box among masked ones has an empty mask.
    boxes, regions, shown = hide(boxes, masks.where(masks.any((1, 2), keepdim=True), filled), cover)
    difficult = (target.get("iscrowd", 0) != 0) | (shown < LEAST_SHOWN)
    left = {**target, "boxes": boxes, "masks": masks & regions, "area": box_area(boxes), "iscrowd": difficult}
    kept = (shown > 0) & (box_area(boxes) > 0)
    if without is not None:
        kept[without] = False
    merged = dict(target)
    for key in (key for key in _PER_OBJECT if key in target):
        values = torch.cat([left[key][kept].to(target[key].dtype), added[key].to(target[key].dtype)])
        merged[key] = (
            tv_tensors.wrap(values, like=target[key]) if isinstance(target[key], tv_tensors.TVTensor) else values
        )
    return merged
