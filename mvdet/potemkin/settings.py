"""How a Potemkin model is fitted."""

from dataclasses import dataclass
from typing import Any

from mvdet.errors import MvdetError

VARIANTS = ("multi", "basic", "global")
MAX_BINS = 64
MAX_PARTS = 64


@dataclass(frozen=True)
class PotemkinSettings:
    variant: str = "multi"
    """`multi`: a primitive for each part. `basic`: one primitive for all parts. `global`: one homography."""
    views: list[Any] | None = None
    """The view bins, as [azimuth, elevation] pairs. Left out: the views in the labels, or two rings for CAD."""
    merge: float = 10.0
    """Labelled views within this many degrees share a bin."""
    max_turn: float = 50.0
    """The farthest that a photo is turned, in degrees."""
    min_quality: float = 0.35
    """A source view is used only if it has pixels of its own for this share of the target view."""
    symmetric: bool | None = None
    """Whether a mirrored photo shows the same object. Left out: true if mirrored views' outlines agree."""
    exemplars: int = 8
    """The most photos kept in a bin, and the most meshes used."""
    parts: int = 6
    """How many parts to find where none are labelled."""
    blend: bool | None = None
    """Whether to blend many small facets into one surface, or else to stack the parts as layers.

    Left out: layers for labelled parts, unless the object is solid and seen in five or more bins.
    """
    facets: int = 24
    """About how many facets a blended model has."""
    prior_count: float = 9.0
    """κ of eq. 2 and 6: how many observed transforms a primitive's transform is worth."""
    basis: int | None = None
    """How many primitives greedy selection (eq. 8) keeps. Left out: all 18."""
    steps: int = 150
    """Steps of gradient descent on the real views; 0 leaves the paper's estimates as they are."""
    cache: str | None = "~/.cache/mvdet"
    """Where the generic phase is kept between runs; null computes it each time."""

    def check(self) -> None:
        """Raises for a value that no fit could use."""
        rules = {
            "variant": (self.variant in VARIANTS, "one of " + ", ".join(VARIANTS)),
            "views": (
                self.views is None or (2 <= len(self.views) <= MAX_BINS and all(map(_is_view, self.views))),
                f"2 to {MAX_BINS} [azimuth, elevation] pairs, such as [[0,0],[45,0]]",
            ),
            "merge": (0 < self.merge <= 45, "above 0 and at most 45"),
            "max_turn": (5 <= self.max_turn <= 120, "from 5 to 120"),
            "min_quality": (0 <= self.min_quality <= 1, "from 0 to 1"),
            "exemplars": (self.exemplars >= 1, "1 or more"),
            "parts": (1 <= self.parts <= MAX_PARTS, f"from 1 to {MAX_PARTS}"),
            "blend": (not self.blend or self.variant == "multi", "left out, unless the variant is multi"),
            "facets": (1 <= self.facets <= 128, "from 1 to 128"),
            "prior_count": (self.prior_count >= 0, "0 or more"),
            "basis": (self.basis is None or self.basis >= 1, "1 or more"),
            "steps": (self.steps >= 0, "0 or more"),
        }
        for key, (holds, wanted) in rules.items():
            if not holds:
                raise MvdetError(f"potemkin_fit.{key}={getattr(self, key)} cannot be used: it must be {wanted}")


def _is_view(view: Any) -> bool:
    """Hydra cannot check this: in a list of lists, it refuses whole numbers as floats."""
    match view:
        case [int() | float() as azimuth, int() | float() as elevation]:
            return abs(azimuth) <= 720 and abs(elevation) <= 90
    return False
