"""How real, virtual and rendered pictures are mixed."""

from dataclasses import dataclass

from mvdet.errors import MvdetError


@dataclass(frozen=True)
class MixSettings:
    real: float = 1.0
    virtual: float = 1.0
    unlabelled: float = 0.8
    cad: float = 2.5
    """Shares of the training pictures, relative to each other. Only the sources that a run has count."""
    mirror: bool | None = None
    """Whether photos are mirrored. Left out: yes, unless a class's meshes differ from their mirror image."""
    views_per_object: int = 4
    """The most virtual views of one object."""
    held_out: int = 24
    """The most photos or scenes to validate on, where `data.validation` names no split."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and value < 0:
                raise MvdetError(f"mix.{name}={value} is negative: give 0 or more")
