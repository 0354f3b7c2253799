"""The keys under `study`."""

from dataclasses import dataclass, field

from mvdet.detectors.windows.settings import check_ranges
from mvdet.errors import MvdetError

STUDIES = ("novel_view", "multi_view", "hog")


@dataclass(frozen=True)
class StudySettings:
    name: str | None = None
    """An experiment to run instead of training a model: one of `STUDIES`."""
    repeats: int = 3
    """Folds of the physical objects; for `hog`, seeds."""
    azimuths: list[float] = field(default_factory=lambda: [0.0, 45.0, 90.0, 135.0])
    """The views that get a recogniser."""
    elevation: float = 0.0
    real: list[int] = field(default_factory=lambda: [1, 2, 3, 6])
    """The numbers of real photos in a view that are tried."""
    virtual: int = 12
    """The most virtual photos added to them."""
    least_turn: float = 0.0
    """Virtual photos come from the nearest other views that lie at least this many degrees away."""
    tests: int = 30
    """Test pictures with an object, and as many without."""

    def __post_init__(self) -> None:
        if self.name not in (None, *STUDIES):
            raise MvdetError(f"study.name={self.name} is unknown: use {', '.join(STUDIES)}")
        check_ranges(self, "study", repeats=(1, 100), elevation=(-90.0, 90), virtual=(1, 10**4), tests=(2, 10**4))
        if not self.azimuths or min(self.real, default=0) < 1:
            raise MvdetError("study.azimuths needs a view, and study.real a list of counts of 1 or more")
