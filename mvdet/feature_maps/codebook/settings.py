"""How the codebook is built and matched. The defaults are the paper's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CodebookSettings:
    azimuth_step: float = 10.0
    elevations: list[float] = field(default_factory=lambda: [0.0, 20.0, 40.0])
    distances: list[float] = field(default_factory=lambda: [4.5, 6.0, 7.5])
    """In radii of the normalised mesh."""
    views_per_class: int | None = 324
    """The budget: how many (mesh, grid cell) pairs of a class are rendered. None renders them all."""
    size: int = 256
    """The side of a training picture."""
    filtering: bool = True
    variation: float = 0.01
    """How far filtering moves each pose parameter, as a share of its range."""
    same_point: float = 0.05
    """How near two features lie on the normalised mesh when they are the same."""
    same_look: float = 0.25
    """How near their unit descriptors lie."""
    keep: float = 0.1
    """The share of each view's features that filtering keeps: those that most of the 81 varied pictures show again."""
    discard: float = 0.6
    """The share of background features that the SVM drops; 0 leaves it out."""
    words: int = 2000
    """K, for each class and for the background."""
    neighbours: int = 5
    ratio: float = 0.98
    """A match must be this much nearer than any word of another class."""
    tolerance: float = 0.5
    """An inlier's radius, in widths of its feature."""
