"""SIFT, SURF, HOG, k-fan and codebook harvesting on whole batches, as CUDA runs them."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from kornia.feature import SIFTFeatureScaleSpace, get_laf_center, get_laf_scale
from torch.nn.functional import interpolate
from torchvision.ops import boxes as box_ops

from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.data.shots import Shot
from mvdet.detectors.fitting import Run
from mvdet.detectors.hog.detector import HogDetector
from mvdet.detectors.hog.settings import HogSettings
from mvdet.detectors.kfan.detector import KfanDetector
from mvdet.detectors.kfan.settings import KfanSettings
from mvdet.detectors.kfan.train import KfanFit
from mvdet.detectors.windows import detector as window_detector
from mvdet.detectors.windows import fit as window_fit
from mvdet.detectors.windows.examples import extract_positive_windows, mine_hard_negatives
from mvdet.detectors.windows.settings import WindowSearch
from mvdet.detectors.windows.view_bins import ViewBins
from mvdet.feature_maps.codebook import harvest
from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.features import batching, sift, surf
from mvdet.features.base import Extractor, Features
from mvdet.render.backdrops import Backdrops
from mvdet.render.bank import MeshBank
from mvdet.render.draws import Draws
from mvdet.render.shapes.builtin import make_shape
from tests.devices.checks import count_ops

IMAGE_SIZES = [(96, 128), (120, 70), (96, 128), (41, 53), (3, 90)]
SEARCH = WindowSearch(zoom=1, octave=2, overlap=0.4123)
"""No two windows have exactly this IoU, so rounding does not decide their NMS."""
hog_only = pytest.mark.parametrize("detector", ["hog", "hog_blocks"], indirect=True)
"""For tests of ranked windows: a k-fan's responses have ties, whose order is arbitrary."""


@pytest.fixture
def enable_batching(monkeypatch):
    """A function that gives the CPU the large batches of CUDA, and disables TF32 convolutions."""

    def enable():
        for module in (window_detector, window_fit, harvest, sift, surf):
            monkeypatch.setattr(module, "get_batch_size", lambda *_: 1 << 16)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    return enable


@pytest.fixture(params=["hog", "hog_blocks", "kfan"])
def detector(request):
    shapes = torch.tensor([[5.0, 5], [7, 4], [4, 6]])
    bins = ViewBins(labels=torch.tensor([0, 0, 1]), azimuths=torch.tensor([0.0, 90, 0]), shapes=shapes)
    if request.param == "kfan":
        settings = KfanSettings(parts=3, radius=2, search=SEARCH)
        model = KfanDetector(["car", "chair"], replace(bins, shapes=2 * shapes), settings)
        model.appearances.normal_(std=0.1)
        model.anchors.random_(-2, 3)
        return model
    settings = HogSettings(descriptor="blocks" if request.param == "hog_blocks" else "compact", search=SEARCH)
    model = HogDetector(["car", "chair"], bins, settings)
    model.templates.normal_(std=0.1)
    model.biases.zero_()
    return model


def make_images(count, size):
    noise = [torch.randn(count, 3, size[0] // stride + 1, size[1] // stride + 1) for stride in (4, 12)]
    return (0.5 + 0.25 * sum(interpolate(layer, size, mode="bicubic") for layer in noise)).clamp(0, 1)


def make_shot(size, object_count):
    boxes = torch.tensor([[2.0, 3, 42, 40], [20, 30, 68, 62], [30, 5, 60, 50]])[:object_count]
    return Shot(
        picture=(255 * make_images(1, size)[0]).byte(),
        boxes=boxes,
        labels=torch.tensor([0, 0, 1])[:object_count],
        views=torch.tensor([[0.0, 0, 0], [90, 0, 0], [0, 0, 0]])[:object_count],
        ignored=torch.tensor([False, False, True])[:object_count],
        slots=torch.full(size, -1, dtype=torch.int16),
    )


def concatenate_windows(batches):
    fields = [vars(windows) for windows in batches]
    return {name: torch.cat([values[name].cpu() for values in fields]) for name in fields[0]}


def assert_constant_op_count(make_call):
    make_call(2)()  # Fills the caches.
    assert count_ops(make_call(2)) == count_ops(make_call(64))


def test_get_batch_size_follows_cuda_memory(monkeypatch):
    monkeypatch.setattr(batching, "get_total_memory", lambda _: 8 << 30)
    assert batching.get_batch_size(torch.device("cuda"), 1 << 26) == 32
    assert batching.get_batch_size(torch.device("cuda"), 1 << 40) == 1
    assert batching.get_batch_size(torch.device("cpu"), 1 << 26, cpu_batch_size=0) == 1


@pytest.mark.parametrize("is_masked", [False, True])
def test_sift_matches_kornia(device, enable_batching, is_masked):
    images = make_images(2, (75, 96))
    mask = torch.zeros(2, 75, 96, dtype=torch.bool)
    mask[0, 11:60, 20:83] = True
    mask[1, :, :51] = True
    reference = SIFTFeatureScaleSpace(1000, upright=True, descriptor_backend="pyramid")
    frames, strengths, descriptors = reference(images, mask[:, None] if is_masked else None)
    enable_batching()
    extractor = sift.Sift()
    features = extractor(images.to(device), mask.to(device) if is_masked else None)
    for index, is_valid in enumerate(features.valid):
        is_expected = strengths[index] > extractor.threshold
        assert int(is_valid.sum()) == int(is_expected.sum()) > 20
        expected_positions = get_laf_center(frames)[index, is_expected] + 0.5
        positions = features.positions[index, is_valid].cpu()
        order = (expected_positions[:, None] - positions).norm(dim=-1).argmin(1)
        torch.testing.assert_close(positions[order], expected_positions, atol=0.02, rtol=0)
        expected_scales = 2 * get_laf_scale(frames)[index, is_expected].flatten()
        torch.testing.assert_close(features.scales[index].cpu()[order], expected_scales, atol=0, rtol=2e-3)
        torch.testing.assert_close(
            features.descriptors[index].cpu()[order], descriptors[index, is_expected], atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("extractor", [sift.Sift(max_features=8), surf.Surf(max_features=8)], ids=["sift", "surf"])
def test_keypoint_op_count_is_independent_of_batch_size(device, enable_batching, extractor):
    enable_batching()
    image = make_images(1, (40, 40)).to(device)
    assert extractor(image).valid.any()

    def make_call(count):
        images = image.repeat(count, 1, 1, 1)
        return lambda: extractor(images, images[:, 0] >= 0)

    assert_constant_op_count(make_call)


def test_padded_batch_has_the_responses_and_boxes_of_single_images(device, enable_batching, detector):
    enable_batching()
    detector = detector.to(device)
    images = [make_images(1, size)[0].to(device) for size in IMAGE_SIZES]

    def compute_cell_table(batch, index):
        pyramid, features = detector.build_feature_pyramid(batch)
        levels = pyramid.levels[index].flatten()
        cell_indices = levels.argsort(stable=True)[int((levels < 0).sum()) :]
        boxes = pyramid.compute_boxes(cell_indices[None, None], detector.shapes)[index]
        return boxes, detector.respond(features)[index].flatten(1)[:, cell_indices]

    for index, image in enumerate(images):
        expected = compute_cell_table([image], 0)
        torch.testing.assert_close(compute_cell_table(images, index), expected, atol=1e-3, rtol=0)


@hog_only
def test_batched_detections_match_single_images(device, enable_batching, detector):
    detector = detector.to(device)
    images = [make_images(1, size)[0].to(device) for size in IMAGE_SIZES]
    enable_batching()
    assert detector.batch([], []) == []
    for image, objects in zip(images, detector.batch(images, []), strict=True):
        assert len(objects.scores)
        torch.testing.assert_close(vars(objects), vars(detector(image)), atol=1e-3, rtol=0, equal_nan=True)


@hog_only
def test_batch_without_positive_scores_has_no_detections(device, detector):
    detector.calibration[:, 1] = -1000
    images = make_images(2, (48, 64)).to(device).unbind()
    assert [objects.boxes.shape for objects in detector.to(device).detect_objects(images)] == [(0, 4)] * 2


def test_responses_on_device_match_cpu(device, enable_batching, detector):
    """The scale is 1, because the CPU resizes in uint8 and CUDA in float32."""
    images = [make_images(1, size)[0] for size in [(96, 128), (64, 40)]]
    expected = detector.respond(detector.build_feature_pyramid(images, [[1], [1]])[1])
    enable_batching()
    detector = detector.to(device)
    _, features = detector.build_feature_pyramid([image.to(device) for image in images], [[1], [1]])
    is_close = torch.isclose(detector.respond(features).cpu(), expected, atol=1e-3)
    assert is_close.float().mean() > 0.99  # Rounding can flip an edge label.


def test_detection_op_count_is_independent_of_batch_size(device, enable_batching, detector, monkeypatch):
    enable_batching()
    # On CUDA, torchvision takes this branch for up to 25,000 boxes. The other one loops over classes.
    monkeypatch.setattr(box_ops, "_batched_nms_vanilla", box_ops._batched_nms_coordinate_trick)
    detector = detector.to(device)
    images = [make_images(1, size)[0].to(device) for size in [(48, 64), (56, 40)]]
    assert_constant_op_count(lambda count: lambda: detector.batch(images * (count // 2), []))


@hog_only
@pytest.mark.parametrize(
    "find_windows",
    [
        pytest.param(lambda detector, shots: extract_positive_windows(detector, shots, False), id="closest_positives"),
        pytest.param(lambda detector, shots: extract_positive_windows(detector, shots, True), id="best_positives"),
        pytest.param(lambda detector, shots: mine_hard_negatives(detector, shots, 2), id="negatives"),
    ],
)
def test_batched_training_windows_match_single_images(device, enable_batching, detector, find_windows):
    enable_batching()
    detector = detector.to(device)
    shots = [make_shot(size, count).to(device) for size, count in zip(IMAGE_SIZES[:4], (3, 2, 0, 1), strict=True)]
    expected = concatenate_windows(
        replace(windows, image_indices=windows.image_indices + index)
        for index, shot in enumerate(shots)
        for windows in find_windows(detector, [shot])
    )
    (windows,) = find_windows(detector, shots)
    assert len(windows.bins) >= 5
    torch.testing.assert_close(concatenate_windows([windows]), expected, atol=1e-3, rtol=0)


def test_negative_mining_op_count_is_independent_of_batch_size(device, enable_batching, detector):
    enable_batching()
    detector = detector.to(device)
    shot = make_shot((48, 64), 1).to(device)
    assert_constant_op_count(lambda count: lambda: list(mine_hard_negatives(detector, [shot] * count, 2)))


@pytest.mark.parametrize("detector", ["kfan"], indirect=True)
def test_batched_training_matches_training_on_single_images(enable_batching, detector, tmp_path, monkeypatch):
    """The detector has appearances, so it ignores the first round's random negatives, which differ by batch size."""
    shots = [replace(make_shot(size, 3), ignored=torch.zeros(3, dtype=torch.bool)) for size in IMAGE_SIZES[:3]]

    def train_detector(name):
        model = deepcopy(detector)
        mixture = Mixture(model.classes, {"real": shots})
        KfanFit(model, mixture).run(mixture, Run(tmp_path / name, torch.device("cpu"), {"logger": False}), 3)
        return model.state_dict()

    enable_batching()
    state = train_detector("batched")
    monkeypatch.setattr(window_fit, "get_batch_size", lambda *_: 1)
    torch.testing.assert_close(state, train_detector("single"), atol=0.02, rtol=0.01)


class PixelExtractor(Extractor, name="subsampled_pixels"):
    dimensions = 3

    def forward(self, images):
        return Features.from_map(images[..., 1::2, 1::2], images.shape[2:])


def make_builder(extractor, device, **settings):
    """The backgrounds are uniform, so the result does not depend on the order of the random crops."""
    backgrounds = Backdrops(torch.full((1, 3, 8, 8), 90, dtype=torch.uint8), torch.ones(1)).to(device)
    bank = MeshBank.pack([make_shape("car", seed) for seed in range(2)]).to(device)
    return harvest.FeatureMapBuilder(extractor, bank, backgrounds, backgrounds, CodebookSettings(**settings))


@pytest.mark.parametrize("filtering", [False, True])
def test_batched_harvest_matches_single_views(device, enable_batching, filtering, monkeypatch):
    builder = make_builder(surf.Surf(), device, views_per_class=2, size=80, keep=0.5, filtering=filtering)
    enable_batching()
    feature_map = builder("car", torch.arange(2), Draws(0))
    monkeypatch.setattr(harvest, "get_batch_size", lambda *_: 1)
    assert len(feature_map.cells.unique()) == 2
    torch.testing.assert_close(vars(feature_map), vars(builder("car", torch.arange(2), Draws(0))), atol=2e-3, rtol=0)


def test_harvest_of_views_without_features_is_empty(device, enable_batching):
    enable_batching()
    feature_map = make_builder(sift.Sift(threshold=1), device, views_per_class=2, size=32)(
        "car", torch.arange(2), Draws(0)
    )
    assert feature_map.descriptors.shape == (0, 128)


def test_harvest_op_count_is_independent_of_view_count(device, enable_batching, monkeypatch):
    """Rendering and background sampling have their own checks, so they are replaced by one result, repeated."""
    builder = make_builder(PixelExtractor(), device, size=12)
    rendering = builder._render_views(torch.tensor([0]), torch.tensor([[30.0, 20, 4.5]]))

    def repeat_rendering(_, index, **__):
        maps = {name: values for name, values in vars(rendering).items() if torch.is_tensor(values)}
        return replace(rendering, **{name: values[index * 0] for name, values in maps.items()})

    monkeypatch.setattr(harvest, "render", repeat_rendering)
    monkeypatch.setattr(Backdrops, "sample", lambda _, count, size, rng: torch.zeros(count, 3, *size, device=device))
    enable_batching()

    def make_call(count):
        sized = replace(builder, settings=replace(builder.settings, views_per_class=count))
        return lambda: sized("car", torch.arange(2), Draws(0))

    assert_constant_op_count(make_call)
