"""Sorting examples into view bins, and what each bin's outlines have in common."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from mvdet.errors import MvdetError
from mvdet.geometry.outlines import convex_hull
from mvdet.potemkin.bins import bridge_gaps, merge_views, mirror_bins, nearest_bin, turn_between, upright_rotation
from mvdet.potemkin.examples import Examples
from mvdet.potemkin.model import TOLERANCE
from mvdet.potemkin.settings import PotemkinSettings


def make_bins(views: Tensor, settings: PotemkinSettings) -> Tensor:
    """The bins (K, 3) that the settings list, or else those of the labelled views (E, 3)."""
    if settings.views is not None:
        listed = pad(views.new_tensor(settings.views), (0, 1))
        listed[:, 0] %= 360
        return listed[~(turn_between(listed[:, None], listed) < 1).tril(-1).any(1)]
    return bridge_gaps(merge_views(views, settings.merge), settings.max_turn)


def choose_examples(
    views: Tensor, labelled: Sequence[bool], instances: Sequence[str | None], bins: Tensor, limit: int
) -> list[int]:
    """Up to `limit` examples in each bin, one of each instance: labelled ones first, then instances with many views."""
    turns, nearest = (values.tolist() for values in nearest_bin(views, bins))
    counts = Counter(instance for instance in instances if instance)
    order = sorted(range(len(views)), key=lambda e: (not labelled[e], -counts[instances[e] or ""], turns[e]))
    members: dict[int, dict[str | int, int]] = {}
    for example in order:
        taken = members.setdefault(nearest[example], {})
        if turns[example] <= TOLERANCE / 2 and len(taken) < limit:
            taken.setdefault(instances[example] or example, example)
    return sorted(example for taken in members.values() for example in taken.values())


@dataclass(frozen=True)
class Survey:
    """E examples in K bins, S of which have any."""

    examples: Examples
    bins: Tensor
    """(K, 3)"""
    index: Tensor
    """(E,) each example's bin"""
    seen: Tensor
    """(S,) the bins that have examples"""
    slots: Tensor
    """(E,) each example's place in `seen`"""

    @classmethod
    def of(cls, examples: Examples, bins: Tensor, what: str = "outlines") -> "Survey":
        """Raises if the examples' views cannot fix points in 3D."""
        index = nearest_bin(examples.views, bins)[1]
        seen, slots = index.unique(return_inverse=True)
        rays = upright_rotation(bins[seen])[:, 2]
        if (rays @ rays.T).abs().min() > 0.98:
            files = ", ".join(list(dict.fromkeys(examples.files))[:3])
            raise MvdetError(
                f"{files}: all the {what} are seen along one axis, which cannot fix the skeleton's depth; "
                "add a view 30° to 150° away"
            )
        return cls(examples, bins, index, seen, slots)

    def mean(self, values: Tensor) -> Tensor:
        """The mean (S, ...) of values (E, ...) in each bin that has examples."""
        members = (self.slots == torch.arange(len(self.seen), device=values.device)[:, None]).to(values.dtype)
        return torch.tensordot(normalize(members, p=1, dim=1), values, 1)

    @property
    def halves(self) -> Tensor:
        """(S, 2) the shape of each bin's box"""
        return self.mean(self.examples.halves.log()).exp()

    def pairs(self, allowed: Tensor) -> list[tuple[int, int]]:
        """The ordered pairs of examples that show one instance in two bins that `allowed` (K, K) marks."""
        groups: dict[str, list[int]] = {}
        for example, instance in enumerate(self.examples.instances):
            if instance:
                groups.setdefault(instance, []).append(example)
        index, flags = self.index.tolist(), allowed.tolist()
        pairs = (pair for group in groups.values() for pair in permutations(group, 2))
        return [(a, b) for a, b in pairs if index[a] != index[b] and flags[index[a]][index[b]]]

    def looks_symmetric(self) -> bool:
        """Whether there are mirrored views, and their outlines agree."""
        views, masks = self.bins[self.seen], self.mean(self.examples.masks)
        twins = mirror_bins(views)
        turns = turn_between(views, views[twins])
        # Any object's outlines from opposite sides mirror each other.
        telling = (twins >= 0) & (turns > 10) & (turns < 170)
        first, second = masks[telling], masks[twins[telling]].flip(-1)
        return bool(telling.any() and first.minimum(second).sum() > 0.85 * first.maximum(second).sum())

    def looks_solid(self) -> bool:
        """Whether the outlines nearly fill their convex hulls, as a car's do and a chair's do not."""
        masks = [mask for mask in (self.examples.masks > 0.5).cpu().numpy() if mask.any()]
        return median(mask.sum() / convex_hull(mask).sum() for mask in masks).item() > 0.78
