"""The settings of `method=dense`."""

from dataclasses import dataclass, field

from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.settings import SearchSettings

FOR_25_PHOTOS = {"close_scenes": 1500, "wide_scenes": 80, "steps": 800}


@dataclass(frozen=True)
class DenseSettings(LearnedSettings):
    width: int = 128
    search: SearchSettings = field(default_factory=SearchSettings)

    def sized(self, examples: int) -> "DenseSettings":
        """With a budget for this many photos and meshes, where none is set."""
        return self.with_budget(FOR_25_PHOTOS, min(max((examples / 25) ** 0.5, 0.6), 7))
