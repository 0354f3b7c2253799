"""Every stage as a call on any device, with inputs that are the same on all. Needs no network and no data."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.random_dino import RandomDino
from benchmarks.timing import Row, time_rate
from mvdet.detectors.data.batch import Batch
from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.dense.losses import vote_losses
from mvdet.detectors.dense.targets import Targets, patch_targets
from mvdet.detectors.hog.detector import HogDetector
from mvdet.detectors.hog.settings import HogSettings
from mvdet.detectors.kfan.detector import KfanDetector
from mvdet.detectors.kfan.settings import KfanSettings
from mvdet.detectors.windows.detector import WindowDetector
from mvdet.detectors.windows.view_bins import ViewBins
from mvdet.feature_maps.album import Album
from mvdet.feature_maps.codebook.harvest import FeatureMapBuilder
from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.feature_maps.codebook.svm import PreFilter
from mvdet.feature_maps.codebook.voter import Codebook, CodebookVoter
from mvdet.feature_maps.compare.comparer import Guesses, compare
from mvdet.feature_maps.detector import FeatureMapDetector
from mvdet.feature_maps.learned.network import VoteNetwork
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.settings import SearchSettings
from mvdet.features.base import Extractor, Features
from mvdet.features.dino import Dino
from mvdet.features.sift import Sift
from mvdet.features.surf import Surf
from mvdet.geometry.camera import intrinsics, project, transform
from mvdet.geometry.clustering import kmeans
from mvdet.geometry.lens import Lens
from mvdet.geometry.matches import Matches
from mvdet.geometry.ransac import ransac_pose
from mvdet.geometry.refine import refine_pose
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.pipelines.demo import built_in_catalogue
from mvdet.potemkin.examples import mesh_examples, render_objects
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.render.backdrops import Backdrops
from mvdet.render.bank import MeshBank
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.render.renderer import render
from mvdet.render.scenes import SceneMaker, Scenes
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.views import ViewSettings, sample_views

Call = Callable[[], Tensor]

CATALOGUE = built_in_catalogue(range(2))
BINS = torch.tensor([(45.0 * step, 20.0, 0.0) for step in range(3)])


@dataclass(frozen=True)
class Load:
    """A stage's work: `count` pictures or problems, `side` pixels square."""

    device: str
    count: int
    side: int

    @property
    def framing(self) -> SceneSettings:
        return SceneSettings(self.side, self.side, object_size=[0.5, 0.8])

    def poses(self) -> tuple[Tensor, Tensor, Tensor]:
        """Rotations, translations and cameras."""
        rotations = view_to_rotation(sample_views(ViewSettings(), self.count, Draws(0)))
        cameras = intrinsics(torch.full((self.count,), 1.75 * self.side), torch.full((2,), self.side / 2))
        translations = torch.tensor([0.0, 0.0, 4.0]).repeat(self.count, 1)
        return rotations.to(self.device), translations.to(self.device), cameras.to(self.device)

    def pictures(self) -> Tensor:
        return _examples(replace(self, device="cpu")).images.to(self.device)


@cache
def scene_maker(device: str) -> SceneMaker:
    return SceneMaker(CATALOGUE, Backdrops.generated(2), ViewSettings(), device)


@cache
def _examples(load: Load) -> Scenes:
    return scene_maker(load.device)(load.count, load.framing, Draws(0))


@cache
def _chair_model() -> PotemkinModel:
    return fit_potemkin(mesh_examples([make_shape("chair", 0)], BINS), PotemkinSettings(steps=0), "chair")


@cache
def _random_dino() -> Dino:
    torch.manual_seed(0)
    extractor = RandomDino()
    extractor.fetch_weights()
    return extractor


def random_detector() -> FeatureMapDetector:
    """The default model, untrained."""
    extractor, learned = deepcopy(_random_dino()), LearnedSettings()
    voter = LearnedVoter(extractor.dimensions, len(CATALOGUE.names), learned.width, learned.dilations)
    voter.network.head.weight.data = 0.05 * Draws(0).normal(*voter.network.head.weight.shape)
    return FeatureMapDetector(CATALOGUE.names, CATALOGUE.shapes, extractor, voter, SearchSettings()).eval()


def _gradient(pictures: Callable[[], Tensor], inputs: list[Tensor]) -> Call:
    return lambda: torch.cat([each.flatten() for each in torch.autograd.grad(pictures().square().sum(), inputs)])


def _renders(load: Load, poses: tuple[Tensor, Tensor, Tensor], meshes: int = 4) -> Call:
    bank = MeshBank.pack(CATALOGUE.meshes).to(load.device)
    index = torch.arange(load.count, device=load.device) % meshes
    return lambda: render(bank, index, *poses, (load.side, load.side)).over(0.0)


def rendering(load: Load) -> Call:
    return _renders(load, load.poses())


def rendering_backward(load: Load) -> Call:
    poses = load.poses()
    return _gradient(_renders(load, poses), [values.requires_grad_() for values in poses[:2]])


def scenes(load: Load) -> Call:
    maker = scene_maker(load.device)
    return lambda: maker(load.count, load.framing, Draws(0)).images


def photo_crops(load: Load) -> Call:
    batch = Batch.of(_examples(replace(load, device="cpu")))
    mixture = Mixture(CATALOGUE.names, {"real": [*map(batch.shot, range(load.count))]}, device=load.device)
    return lambda: mixture.batch(0, load.count, load.framing).images


def _turning(load: Load) -> tuple[PotemkinModel, tuple]:
    model = deepcopy(_chair_model()).to(load.device)
    sources = model.prepare(render_objects(make_shape("chair", 0), BINS[1:2], load.side).to(load.device))
    views = BINS[1].repeat(load.count, 1)
    # None is the source's own view, whose samples lie on the kinks of bilinear interpolation.
    views[:, 0] = torch.linspace(15, 70, load.count)
    return model, (sources, views.to(load.device), torch.zeros(load.count, dtype=torch.long, device=load.device))


def virtual_views(load: Load) -> Call:
    model, arguments = _turning(load)
    return lambda: model.draw(*arguments).over(0.0)


def virtual_views_backward(load: Load) -> Call:
    model, arguments = _turning(load)
    model.requires_grad_()
    return _gradient(lambda: model(*arguments).colour, [model.transforms])


def pose_fit(load: Load) -> Call:
    """P3P, RANSAC and refinement, with half of the matches wrong."""
    draws, (rotations, translations, cameras) = Draws(0), load.poses()
    points = draws.uniform(-0.6, 0.6, load.count, 200, 3).to(load.device)
    pixels = project(transform(points, rotations, translations), cameras)
    pixels[:, 100:] = draws.uniform(0, load.side, load.count, 100, 2).to(load.device)
    ones = torch.ones_like(points[..., 0])
    matches = Matches(points, pixels, ones, ones * load.side / 100)

    def solve() -> Tensor:
        fit = ransac_pose(matches, cameras)
        return refine_pose(matches, cameras, fit.rotation, fit.translation).rotation

    return solve


def comparison(load: Load) -> Call:
    """Render-and-compare, from poses a few degrees off."""
    (rotations, translations, cameras), numbers = load.poses(), torch.arange(load.count, device=load.device)
    bank, meshes = MeshBank.pack(CATALOGUE.meshes).to(load.device), numbers % 2
    album = Album.of(list(_renders(load, load.poses(), 2)()), [*map(Lens, cameras)])
    turn = view_to_rotation(torch.tensor([[0.0, 0, 0], [4, 3, 2]])).to(load.device)
    voters = torch.cat([cameras[:, None, :2, 2], torch.ones_like(cameras[:, :1, :1])], -1)
    hulls = CATALOGUE.shapes.hulls.to(load.device)[meshes]
    starts = rotations @ turn[0].T @ turn[1], translations
    guesses = Guesses(numbers, meshes, hulls, *starts, 0.0 * numbers, voters, 0 * translations)
    return lambda: compare(bank, album, guesses, load.count)[0].rotation


def _keypoints(extractor: Extractor, load: Load) -> Call:
    """The mean descriptor, since rounding may reorder the features."""
    extractor, pictures = extractor.to(load.device), load.pictures()
    return lambda: normalize(extractor(pictures).descriptors.sum(1))


def surf(load: Load) -> Call:
    return _keypoints(Surf(), load)


def sift(load: Load) -> Call:
    return _keypoints(Sift(max_features=2 * load.side), load)


def dino(load: Load) -> Call:
    extractor, pictures = deepcopy(_random_dino()).to(load.device), load.pictures()
    return lambda: extractor(pictures).descriptors


def k_means(load: Load) -> Call:
    points = Draws(0).normal(load.count * load.side, 16).to(load.device)
    return lambda: kmeans(points, 32, 3)[0]


def codebook_votes(load: Load) -> Call:
    draws, settings, words, side = Draws(0), CodebookSettings(), torch.arange(60), load.side // 16
    descriptors, entries = normalize(draws.normal(len(words), 32)), words.repeat(4)
    cells, points = draws.integers(100, len(entries)), draws.normal(len(entries), 3)
    book = Codebook(descriptors, words // 20, entries, cells, draws.uniform(0.5, 1, len(entries)), points)
    voter = CodebookVoter(book, PreFilter.fit(descriptors[:40], descriptors[40:], 0.5), settings).to(load.device)
    seen = descriptors[draws.integers(len(words), load.count, side, side)].movedim(-1, 1)
    features = Features.from_map((seen + 0.1 * draws.normal(*seen.shape)).to(load.device), (load.side, load.side))
    return lambda: voter(features, 4).scores


def harvest_codebook(load: Load) -> Call:
    """Views with filtering, each of which takes 28 renders and SURF on 82 images. Returns their mean descriptor."""
    # Uniform backgrounds make the result independent of the batch size, which changes the random crops.
    backgrounds = Backdrops(torch.full((1, 3, 64, 64), 128, dtype=torch.uint8), torch.ones(1))
    backgrounds = backgrounds.to(torch.device(load.device))
    bank = MeshBank.pack(CATALOGUE.meshes).to(load.device)
    settings = CodebookSettings(views_per_class=load.count, size=load.side)
    builder = FeatureMapBuilder(Surf(), bank, backgrounds, backgrounds, settings)

    def harvest() -> Tensor:
        feature_map = builder("benchmark", torch.arange(len(bank)), Draws(0))
        return feature_map.weights @ feature_map.descriptors / load.count

    return harvest


def _responses(detector: WindowDetector, load: Load) -> Call:
    detector, pictures = detector.to(load.device), (255 * load.pictures()).byte()

    def respond() -> Tensor:
        images = pictures.unbind()
        scans = (detector.build_feature_pyramid(images[chunk]) for chunk in detector.split_batch(images))
        return torch.cat([detector.respond(features) * pyramid.inside[:, None] for pyramid, features in scans])

    return respond


def _windows() -> ViewBins:
    return ViewBins(torch.zeros(2, dtype=torch.long), torch.tensor([0.0, 90]), torch.tensor([[5.0, 5], [7, 4]]))


def hog(load: Load) -> Call:
    detector = HogDetector(["car"], _windows(), HogSettings())
    detector.templates.uniform_(generator=Draws(0).generator)
    detector.biases.zero_()
    return _responses(detector, load)


def k_fan(load: Load) -> Call:
    detector = KfanDetector(["car"], _windows(), KfanSettings(k=2))
    detector.appearances.uniform_(generator=Draws(0).generator)
    return _responses(detector, load)


def training_step(load: Load) -> Call:
    """The vote network's targets, losses and gradients."""
    draws, stride = Draws(0), 16
    network = VoteNetwork(32, len(CATALOGUE.names), 64, [1, 2])
    for parameter in network.parameters():
        parameter.data = 0.05 * draws.normal(*parameter.shape)
    network, examples = network.to(load.device), _examples(load)
    grid = draws.normal(load.count, load.side // stride, load.side // stride, 32).to(load.device)

    def losses() -> Tensor:
        targets = Targets.unpack(patch_targets(Batch.of(examples), stride))
        return torch.stack(list(vote_losses(network(grid), targets).values()))

    return _gradient(losses, list(network.parameters()))


TOLERANCES: dict[Callable[[Load], Call], float] = {
    rendering: 0.02,
    rendering_backward: 0.05,
    scenes: 0.02,
    photo_crops: 0.01,
    virtual_views: 0.02,
    virtual_views_backward: 0.05,
    pose_fit: 0.005,
    comparison: 0.05,
    surf: 0.02,
    sift: 0.05,
    dino: 0.05,
    k_means: 0.01,
    codebook_votes: 0.01,
    harvest_codebook: 0.1,
    hog: 0.03,
    k_fan: 0.03,
    training_step: 0.02,
}
"""The stages, each with the largest `gap` from the CPU that rounding, TF32, bfloat16 and the CPU's kernels explain."""


def time_feature_stages(device: str, image_count: int) -> list[Row]:
    """The classical features and detectors, on batches of `image_count` images of 256²."""
    load = Load(device, image_count, 256)
    return [
        time_rate(f"{stage.__name__}, 256²", stage(load), image_count, device) for stage in (hog, k_fan, sift, surf)
    ]


def gap(result: Tensor, on_cpu: Tensor) -> float:
    """The mean difference, as a share of the mean magnitude."""
    return float((result.cpu() - on_cpu).abs().mean() / on_cpu.abs().mean())
