"""From the `data.*` keys to the data module."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from mvdet.detectors.data.mixture import BACKGROUNDS, Mixture
from mvdet.detectors.data.photos import BackgroundShots, PhotoShots
from mvdet.detectors.data.scenes import SceneShots
from mvdet.detectors.data.settings import MixSettings
from mvdet.detectors.data.shots import Shots
from mvdet.detectors.fitting import RESUME, Run
from mvdet.detectors.ranks import rank
from mvdet.errors import MvdetError
from mvdet.feature_maps.detector import FeatureMapDetector
from mvdet.feature_maps.objects import Detector
from mvdet.io.records import Photo
from mvdet.io.writers.labels import write_inferred
from mvdet.pipelines.finder import Finder
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.pipelines.training.choice import Choice, choose
from mvdet.pipelines.training.methods import fit_method
from mvdet.pipelines.training.outlines import with_outlines
from mvdet.pipelines.training.pseudo_labels import NEEDS_SHAPES, knows_shapes, pseudo_labelled, unlabelled_photos
from mvdet.pipelines.training.viewpoints import lacks_viewpoint, with_viewpoints
from mvdet.render.backdrops import Backdrops
from mvdet.render.catalogue import Catalogue
from mvdet.render.scenes import SceneMaker

log = logging.getLogger(__name__)

SCENES_TO_A_CLASS = 300
"""For the methods that go through whole pictures, not batches."""
VALIDATION_BATCH_SIZE = 8
INFERRED = "inferred.json"
PSEUDO_LABELS = "unlabelled.json"


def gather(settings: TrainSettings, folder: Path, device: torch.device) -> Mixture:
    """Writes the labels that it infers into `folder`."""
    given = choose(settings.data, settings.mix.held_out, settings.seed)
    choice = complete(given, settings, folder, device)
    save_inferred(given, choice.photos, folder)
    return mix(replace(choice, unlabelled=label_unlabelled(choice, settings, folder, device)), settings, device)


def complete(choice: Choice, settings: TrainSettings, folder: Path, device: torch.device) -> Choice:
    """With the outlines and viewpoints that training needs and the photos lack."""
    photos, infer = choice.photos, settings.infer
    if settings.turning and not photos:
        raise MvdetError("virtual views are made from labelled photos: give data.photos=SET, or virtual=false")
    modelled = choice.catalogue.names if choice.catalogue else ()
    finder = Finder.load(infer.model, str(device)) if infer.model else None
    shaped = knows_shapes(finder, choice.classes) if finder else len(modelled) == len(choice.classes)
    if settings.data.unlabelled and not shaped:
        raise MvdetError(NEEDS_SHAPES)
    if infer.outlines or (infer.outlines is None and settings.turning):
        photos = with_outlines(photos, infer, device)
    lacking = any(lacks_viewpoint(a) and a.category in modelled for photo in photos for a in photo.annotations)
    if not finder and choice.catalogue and lacking and (settings.turning or settings.method in ("hog", "kfan")):
        finder = _labeller(choice.catalogue, _for_views(settings, choice.catalogue), folder / RESUME / "views", device)
    return replace(choice, photos=with_viewpoints(photos, finder) if finder else photos)


def label_unlabelled(
    choice: Choice, settings: TrainSettings, folder: Path, device: torch.device, trained: Detector | None = None
) -> tuple[Photo, ...]:
    """`data.unlabelled`, labelled by `infer.model`, else by `trained` if it is a 3D Feature Map, else by a new one."""
    if not (settings.data.unlabelled and settings.mix.unlabelled):
        return ()
    photos = unlabelled_photos(settings.data.unlabelled, choice.photos + choice.validation, settings.seed)
    if settings.infer.model:
        finder = Finder.load(settings.infer.model, str(device))
    elif isinstance(trained, FeatureMapDetector):
        finder = Finder(trained)
    elif choice.catalogue and photos:
        finder = _labeller(choice.catalogue, settings, folder / RESUME / "labeller", device)
    else:
        return ()
    labelled = pseudo_labelled(photos, finder, choice.classes)
    if labelled and rank() == 0:
        write_inferred(folder / PSEUDO_LABELS, None, labelled, choice.classes)
    return labelled


def _for_views(settings: TrainSettings, catalogue: Catalogue) -> TrainSettings:
    """A small budget is enough to tell views apart."""
    learned, classes = settings.feature_maps.learned.sized_for_meshes(catalogue.counts), len(catalogue.names)
    scenes, steps = min(learned.close_scenes, 400 + 300 * classes), min(learned.steps, 200 + 150 * classes)
    learned = replace(learned, close_scenes=scenes, wide_scenes=0, steps=steps, finetune=False)
    recipe = replace(settings.feature_maps, learned=learned, atlas_views=settings.feature_maps.atlas_views // 2)
    return replace(settings, feature_maps=recipe)


def _labeller(catalogue: Catalogue, settings: TrainSettings, folder: Path, device: torch.device) -> Finder:
    log.info("Training a 3D Feature Map to infer labels with")
    data = replace(settings.data, unlabelled=None)
    settings = replace(settings, data=data, virtual=False, mix=MixSettings(held_out=0))
    group = {key: value for key, value in settings.trainer.items() if key in ("devices", "num_nodes")}
    run = Run(folder, device, group)
    mixture = mix(Choice(catalogue.names, catalogue), settings, device)
    return Finder(fit_method("feature_maps", mixture, catalogue, settings, run).to(device).eval())


def save_inferred(given: Choice, completed: Sequence[Photo], folder: Path) -> None:
    if rank() == 0 and tuple(completed) != given.photos:
        write_inferred(folder / INFERRED, given.photos, completed, given.classes)
        log.info("Labels were inferred: check them in the model's %s", INFERRED)


def mix(choice: Choice, settings: TrainSettings, device: torch.device) -> Mixture:
    sources: dict[str, Shots] = {"real": PhotoShots(choice.photos, choice.classes)}
    sources["unlabelled"] = PhotoShots(choice.unlabelled, choice.classes)
    validation: Shots = PhotoShots(choice.validation, choice.classes)
    backdrops = Backdrops.from_photos(settings.data.backgrounds, settings.seed) if settings.data.backgrounds else None
    if backdrops:
        sources[BACKGROUNDS] = BackgroundShots(backdrops)
    if settings.turning:
        from mvdet.pipelines.training.virtual import virtual_shots  # the Potemkin model is slow to import

        sources["virtual"] = virtual_shots(choice, settings, device)
    symmetric = True
    if catalogue := choice.catalogue:
        maker = SceneMaker(
            catalogue, backdrops or Backdrops.generated(seed=settings.seed), settings.views, device, settings.renderer
        )
        sources["cad"] = SceneShots(maker, SCENES_TO_A_CLASS * len(catalogue.names), (settings.seed, -2))
        validation = validation or SceneShots(maker, settings.mix.held_out, (settings.seed, -3), VALIDATION_BATCH_SIZE)
        symmetric = bool(catalogue.shapes.symmetric.all())
    if not len(validation) and settings.mix.held_out:
        log.info("There are too few photos to hold any out, so training is not validated")
    shares = {name: getattr(settings.mix, name) for name in ("real", "virtual", "unlabelled", "cad")}
    mirror = symmetric if settings.mix.mirror is None else settings.mix.mirror
    return Mixture(choice.classes, sources, shares, validation, mirror, settings.seed, device)
