"""How a window detector searches a photo."""

from dataclasses import dataclass
from typing import Any

from mvdet.errors import MvdetError


def check_ranges(settings: Any, prefix: str, **ranges: tuple[float, float]) -> None:
    """Raises unless each named field is a number in its range, and a whole one where the range's ends are."""
    for key, (low, high) in ranges.items():
        value, whole = getattr(settings, key), isinstance(low, int)
        if not isinstance(value, int if whole else (int, float)) or not low <= value <= high:
            kind = "a whole number" if whole else "a number"
            raise MvdetError(f"{prefix}.{key}={value} cannot be used: give {kind} from {low:g} to {high:g}")


@dataclass(frozen=True)
class WindowSearch:
    """Saved with the model; `mvdet detect` can override them."""

    zoom: float = 1.75
    """The most that a photo is enlarged, which sets the smallest object found."""
    side: int = 1024
    """The most pixels along the finest level's longer side."""
    octave: int = 5
    """Levels for each halving of the photo."""
    overlap: float = 0.4
    """Of two boxes of a class that overlap more, the weaker goes."""
    threshold: float = 0.5
    """The lowest score kept, unless the caller names one."""

    def __post_init__(self) -> None:
        check_ranges(
            self, "search", zoom=(0.1, 8), side=(32, 4096), octave=(1, 20), overlap=(0.0, 1), threshold=(0.0, 1)
        )
