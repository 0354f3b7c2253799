"""The keys under `kfan`."""

from dataclasses import dataclass, field

from mvdet.detectors.windows.settings import WindowSearch, check_ranges


@dataclass(frozen=True)
class KfanSettings:
    bins: int = 8
    """Azimuth bins of a class. Those with too few objects are left out."""
    side: float = 18.0
    """The square root of a window's area, in cells of 4 pixels."""
    k: int = 1
    """How many reference parts the others hang from: 1 or 2."""
    parts: int = 8
    radius: int = 4
    """Cells that a part's patch extends each way from its centre."""
    play: int = 2
    """The most cells that a part moves from its expected place."""
    textures: int = 24
    """Kinds of background that a patch is compared with. The paper has 1."""
    prior_count: float = 4.0
    """How many examples the edges round a cell are worth in the estimate of its own."""
    pictures: int = 200
    """The most pictures searched for the background's statistics, and for calibration."""
    search: WindowSearch = field(default_factory=lambda: WindowSearch(zoom=1.0, octave=4))

    def __post_init__(self) -> None:
        check_ranges(self, "kfan", bins=(1, 72), side=(6.0, 64), k=(1, 2), parts=(2, 32), radius=(1, 12), play=(1, 8))
        check_ranges(self, "kfan", textures=(1, 64), prior_count=(0.01, 1000), pictures=(4, 10**6))
