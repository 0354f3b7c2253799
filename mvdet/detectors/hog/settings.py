"""The keys under `hog`."""

from dataclasses import dataclass, field

from mvdet.detectors.windows.settings import WindowSearch, check_ranges
from mvdet.errors import MvdetError

DESCRIPTORS = ("compact", "blocks")


@dataclass(frozen=True)
class HogSettings:
    bins: int = 8
    """Azimuth bins of a class. Those with too few objects are left out."""
    side: float = 7.0
    """The square root of a window's area, in cells of 8 pixels."""
    margin: float = 1.25
    """Cells of context round the box."""
    descriptor: str = "compact"
    """`blocks`: Dalal and Triggs' 36 values. `compact`: the 31 of Felzenszwalb et al., with signed gradients."""
    penalty: float = 0.01
    """The support vector machine's C."""
    object_weight: float = 3.0
    """How many false alarms an object weighs."""
    rounds: int = 4
    """The first takes random negatives, and the others mine hard ones."""
    pictures: int = 400
    """The most pictures searched for negatives in a round."""
    negatives: int = 3000
    """The most kept for a bin between rounds."""
    search: WindowSearch = field(default_factory=WindowSearch)

    def __post_init__(self) -> None:
        if self.descriptor not in DESCRIPTORS:
            raise MvdetError(f"hog.descriptor={self.descriptor} is unknown: use {', '.join(DESCRIPTORS)}")
        check_ranges(self, "hog", bins=(1, 72), side=(3.0, 20), margin=(0.0, 4), penalty=(1e-6, 100))
        check_ranges(self, "hog", object_weight=(0.01, 1000), rounds=(2, 100))
        check_ranges(self, "hog", pictures=(4, 10**6), negatives=(10, 10**6))
