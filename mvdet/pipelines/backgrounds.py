"""`mvdet backgrounds`: fit the statistics that stand in for `data.backgrounds`."""

from dataclasses import dataclass, field
from pathlib import Path

from mvdet.feature_maps.background import BackgroundStatistics, background_descriptors
from mvdet.features.build import FeatureSettings, build_extractor
from mvdet.io.outputs import output_folder
from mvdet.io.photos import find_photos
from mvdet.pipelines.device import choose_device
from mvdet.pipelines.plugins import import_plugins
from mvdet.render.backdrops import Backdrops
from mvdet.render.draws import Draws


@dataclass(frozen=True)
class BackgroundsSettings:
    input: str
    """Photos of ordinary scenes, without the classes that will be trained."""
    out: str
    features: FeatureSettings = field(default_factory=FeatureSettings)
    words: int = 4000
    samples: int = 200_000
    plugins: list[str] = field(default_factory=list)
    seed: int = 0
    device: str = "auto"
    overwrite: bool = False


def fit_backgrounds(settings: BackgroundsSettings) -> Path:
    """Returns the folder, for `feature_maps.statistics`."""
    device, draws = choose_device(settings.device), Draws(settings.seed)
    import_plugins(settings.plugins)
    with output_folder(settings.out, settings.overwrite, inputs=find_photos(settings.input)) as folder:
        backdrops = Backdrops.from_photos(settings.input, settings.seed).to(device)
        extractor = build_extractor(settings.features)
        extractor.fetch_weights()
        descriptors = background_descriptors(extractor.eval().to(device), backdrops, settings.samples, draws)
        BackgroundStatistics.fit(descriptors, settings.words, draws).save(folder, settings.features)
    return Path(settings.out)
