"""How the learned voter is built and trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from mvdet.errors import MvdetError
from mvdet.render.layout import SceneSettings

TO_THE_DATA = -1
FULL_BUDGET = {"close_scenes": 12_000, "wide_scenes": 400, "steps": 6500}
SHARE_OF_A_PART = 0.18
"""Of the full budget. A class of several meshes gets twice as much."""


@dataclass(frozen=True)
class LearnedSettings:
    close: SceneSettings = field(
        default_factory=lambda: SceneSettings(
            width=224,
            height=224,
            groups=1,
            object_size=[0.2, 1.5],
            close_ups=0.7,
            empty=0.1,
            halved=0.25,
            plain=0.15,
            borders=0.25,
            blur=2.0,
        )
    )
    """Scenes like the zoomed crops of the second look."""
    wide: SceneSettings = field(
        default_factory=lambda: SceneSettings(
            width=448, height=336, groups=4, object_size=[0.1, 0.9], empty=0.2, blur=1.2
        )
    )
    """Scenes like whole photos."""
    close_scenes: int = TO_THE_DATA
    wide_scenes: int = TO_THE_DATA
    width: int = 160
    dilations: list[int] = field(default_factory=lambda: [1, 2, 4, 2, 1])
    steps: int = TO_THE_DATA
    batch_patches: int = 4096
    learning_rate: float = 0.003
    weight_decay: float = 0.1
    finetune: bool = False
    """Train the backbone too, on pictures made as training runs. That is for a GPU."""
    backbone_rate: float = 2e-5
    dropout: float = 0.25
    """The share of descriptor channels hidden in each training scene."""
    noise: float = 0.4
    """Noise added to training descriptors, in standard deviations."""
    blend: float = 0.7
    """The most of another scene's descriptors that is mixed into a training scene."""

    def sized_for_meshes(self, counts: Sequence[int]) -> Self:
        """With a budget for classes of so many meshes each, where none is set."""
        return self.with_budget(FULL_BUDGET, min(SHARE_OF_A_PART * sum(min(count, 2) for count in counts), 1))

    def with_budget(self, budget: Mapping[str, int], scale: float) -> Self:
        unset = {key: round(size * scale) for key, size in budget.items() if getattr(self, key) == TO_THE_DATA}
        return replace(self, **unset)  # type: ignore[arg-type]

    def check(self) -> None:
        for name, lowest in (("close_scenes", 1), ("wide_scenes", 0), ("width", 1), ("steps", 1), ("batch_patches", 1)):
            if getattr(self, name) < lowest:
                raise MvdetError(f"{name}={getattr(self, name)} is too few: give at least {lowest}")
