"""What HOG and k-fan share, and that each learns."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.nn.functional import avg_pool2d, interpolate

from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.data.photos import make_shot
from mvdet.detectors.fitting import Run
from mvdet.detectors.hog.settings import HogSettings
from mvdet.detectors.hog.train import HogFit, train_hog
from mvdet.detectors.kfan.settings import KfanSettings
from mvdet.detectors.kfan.train import train_kfan
from mvdet.detectors.storage import load_detector, save_detector
from mvdet.detectors.windows.calibration import calibrate
from mvdet.detectors.windows.examples import mine_hard_negatives
from mvdet.detectors.windows.pyramid import Pyramid, cut_windows
from mvdet.detectors.windows.settings import WindowSearch
from mvdet.detectors.windows.view_bins import lay_out_bins, open_bins
from mvdet.errors import MvdetError
from mvdet.geometry.boxes import box_of_mask, overlap, share_inside
from mvdet.io.files import write_json
from mvdet.io.photos import write_picture
from mvdet.io.records import Annotation
from mvdet.io.writers.base import corner_and_size
from mvdet.potemkin.examples import render_objects
from mvdet.render.backdrops import Backdrops
from mvdet.render.draws import Draws
from mvdet.render.shapes.builtin import make_shape

SEARCH = WindowSearch(zoom=1, octave=3)
METHODS = {
    "hog": (train_hog, HogSettings(rounds=3, search=SEARCH)),
    "kfan": (train_kfan, KfanSettings(side=14, radius=3, play=2, search=SEARCH)),
}


@pytest.fixture(scope="module")
def shots():
    """Eight cars, each from the front and the side, and then twelve backgrounds."""
    draws, made = Draws(0), []
    behind = Backdrops.generated(8).sample(28, (144, 192), draws)
    for seed in range(8):
        cars = render_objects(make_shape("car", seed), torch.tensor([[0.0, 5, 0], [90, 5, 0]]), 192)
        for picture, mask, azimuth in zip(cars.pictures, cars.masks, (0, 90), strict=True):
            shift = (draws.integers(25, 2) - 12).tolist()
            picture, mask = (values.roll(shift, (-2, -1))[..., 24:168, :] for values in (picture, mask))
            left, top, right, bottom = box_of_mask(mask).tolist()
            label = Annotation("car", (left, top, right - left, bottom - top), azimuth=azimuth)
            made.append(make_shot((255 * picture.where(mask, behind[len(made)])).byte(), [label], [mask], ["car"]))
    return made + [make_shot((255 * picture).byte(), [], [], []) for picture in behind[16:]]


def train(method, folder, real, backgrounds, **options):
    function, settings = METHODS[method]
    mixture = Mixture(["car"], {"real": real, "backgrounds": backgrounds})
    return function(mixture, settings, Run(folder, torch.device("cpu"), options))


@pytest.fixture(scope="module", params=METHODS)
def detector(request, shots, tmp_path_factory):
    return train(request.param, tmp_path_factory.mktemp("run"), shots[:12], shots[16:24])


def test_unseen_cars_are_found_with_their_view_at_the_default_threshold(detector, shots):
    kept = 0
    for shot in shots[12:16]:
        found = detector(shot.picture / 255)
        assert overlap(found.boxes[0], shot.boxes[0]) > 0.5
        assert found.views[0, 0] % 180 == shot.views[0, 0]
        assert 0 < found.scores[0] <= 1
        assert (found.scores.diff() <= 0).all()
        kept += int(found.scores[0] > detector.search.threshold)
    assert kept >= 3
    assert sum(int((detector(shot.picture / 255).scores > 0.5).sum()) for shot in shots[24:]) <= 1


def test_a_larger_car_is_found(detector, shots):
    found = detector(interpolate(shots[13].picture[None] / 255, scale_factor=2.3, mode="bilinear")[0])
    assert overlap(found.boxes[0], 2.3 * shots[13].boxes[0]) > 0.5


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (700, 3)])
def test_odd_pictures_give_boxes_within_them_and_no_confident_one(detector, size):
    found = detector(torch.rand(3, *size))
    assert (found.scores < 0.5).all()
    assert (share_inside(found.boxes, torch.tensor([0, 0, size[1], size[0]])) > 0.999).all()


def test_a_saved_model_finds_the_same(detector, shots, tmp_path):
    save_detector(tmp_path, detector, {})
    loaded, image = load_detector(tmp_path), shots[12].picture / 255
    assert loaded.search == SEARCH
    torch.testing.assert_close(vars(loaded(image)), vars(detector(image)), equal_nan=True)


def test_the_search_stays_on_the_device_and_never_waits(detector, tmp_path):
    save_detector(tmp_path, detector, {})
    meta = load_detector(tmp_path).to("meta")
    pyramid, features = meta.build_feature_pyramid([torch.empty(3, 96, width, device="meta") for width in (128, 90)])
    assert meta.respond(features).shape == (2, len(meta.labels), *pyramid.levels.shape[1:])


def test_no_false_alarm_lies_on_an_object_even_an_ignored_one(detector, shots):
    shot = replace(shots[1], ignored=torch.tensor([True]))
    bare = replace(shots[16], picture=shot.picture)
    with_object, without_object = mine_hard_negatives(detector, [shot, bare], 1)
    assert with_object.responses.max() < without_object.responses.max()


@pytest.mark.parametrize("method", METHODS)
def test_objects_of_unknown_view_train(method, shots, tmp_path):
    unknown = [replace(shot, views=shot.views * math.nan) for shot in shots[1:12:2]]
    found = train(method, tmp_path, unknown, shots[16:20])(shots[13].picture / 255)
    assert overlap(found.boxes[0], shots[13].boxes[0]) > 0.5
    assert found.views.isnan().all()


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_ends_as_an_unbroken_one(method, shots, tmp_path):
    class Killer(Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 2:
                raise InterruptedError

    data, epochs = (shots[:4], shots[16:18]), []

    class Counter(Callback):
        def on_train_epoch_start(self, trainer, _):
            epochs.append(trainer.current_epoch)

    saver = ModelCheckpoint(tmp_path / "b/resume", "last", save_on_train_epoch_end=True, enable_version_counter=False)
    with pytest.raises(InterruptedError):
        train(method, tmp_path / "b", *data, callbacks=[Killer(), saver])
    resumed = train(method, tmp_path / "b", *data, callbacks=[Counter()], enable_checkpointing=False)
    assert epochs == [2]
    torch.testing.assert_close(resumed.state_dict(), train(method, tmp_path / "a", *data).state_dict(), rtol=0, atol=0)


def test_objects_that_are_all_too_small_are_refused(shots, tmp_path):
    with pytest.raises(MvdetError, match="no car fits a window"):
        train("hog", tmp_path, [replace(shots[0], boxes=torch.tensor([[10.0, 10, 16, 16]]))], [])


def test_objects_that_leave_no_background_are_refused(shots, tmp_path):
    labels = [Annotation("car", (0, 0, 56, 56), difficult=hard) for hard in (False, True)]
    with pytest.raises(MvdetError, match="leaves no negatives"):
        train("hog", tmp_path, [make_shot(shots[0].picture[:, :56, :56], labels, [None, None], ["car"])], [])


def test_two_ranks_end_with_the_same_model(shots, tmp_path):
    for number, shot in enumerate(shots[:4]):
        write_picture(tmp_path / f"set/{number}.png", shot.picture)
    boxes = [corner_and_size(shot.boxes[0].tolist()) for shot in shots[:4]]
    content = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(4)],
        "annotations": [{"id": n, "image_id": n, "category_id": 1, "bbox": box} for n, box in enumerate(boxes)],
        "categories": [{"id": 1, "name": "car"}],
    }
    write_json(tmp_path / "set/annotations.json", content)
    (tmp_path / "spy.py").write_text(
        "import torch\nfrom mvdet.detectors.windows.fit import WindowFit\n"
        "WindowFit.on_train_end = lambda fit: torch.save(fit.detector.templates, f'rank{fit.global_rank}')"
    )
    keys = ["method=hog", "hog.rounds=2", "data.photos=set", "trainer.devices=2", "device=cpu", "plugins=[spy.py]"]
    subprocess.run([sys.executable, "-m", "mvdet", "train", *keys, "out=out"], cwd=tmp_path, check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"rank{n}") for n in (0, 1))
    assert first.any()
    assert first.equal(second)


def test_scores_stay_low_off_objects_when_training_met_no_false_alarm(shots, tmp_path, monkeypatch):
    monkeypatch.setattr(HogFit, "lowest", -0.3)
    detector = train("hog", tmp_path, shots[:8], shots[16:24])
    assert detector(shots[24].picture / 255).scores.max() < 0.5 < detector(shots[1].picture / 255).scores.max()


def test_a_pyramid_maps_each_cell_back_to_its_pixels():
    ramps = torch.stack([*torch.meshgrid(torch.arange(200), torch.arange(120), indexing="xy"), torch.zeros(120, 200)])
    scales = [2 ** (-n / 3) for n in range(-1, 7)]
    pyramid = Pyramid.from_images([ramps.byte()], [scales], 8, (2, 3), lambda images, _: avg_pool2d(images.float(), 8))
    image_indices, cell_indices = pyramid.inside.flatten(1).nonzero().T
    boxes = pyramid.compute_boxes(cell_indices[None, None], torch.ones(1, 2))[0, 0]
    centres = cut_windows(pyramid.cells, image_indices, cell_indices, (2, 3))[:, :2, 2, 3] + 0.5
    torch.testing.assert_close((boxes[:, :2] + boxes[:, 2:]) / 2, centres, atol=1.5, rtol=0)
    seen = cut_windows(pyramid.levels[:, None], image_indices, cell_indices, (2, 3)).flatten(1)
    assert ((seen == pyramid.levels.flatten()[cell_indices, None]) | (seen < 0)).all()
    assert pyramid.levels.unique().tolist() == list(range(-1, len(scales)))


def test_bins_follow_the_views_and_odd_shapes_get_their_own():
    azimuths = torch.tensor([355.0] * 5 + [100] * 5 + [180] + [math.nan] * 40 + [0] * 9)
    sizes = torch.tensor([[10.0, 10]] * 5 + [[40, 10]] * 5 + [[10, 10]] * 11 + [[10, 40]] * 30 + [[20, 10]] * 9)
    bins = lay_out_bins(torch.zeros(60, dtype=torch.long), azimuths, sizes, torch.arange(60) < 51, 8, 6)
    torch.testing.assert_close(bins.azimuths, torch.tensor([0, 90, math.nan]), equal_nan=True)
    torch.testing.assert_close(bins.shapes, torch.tensor([[6.0, 6], [12, 3], [3, 12]]))


@pytest.mark.parametrize(
    ("azimuth", "slack", "wanted"), [(10, 0, [0]), (10, 45, [0, 1]), (200, 45, [1]), (math.nan, 0, [0, 1, 2])]
)
def test_an_object_trains_only_bins_of_its_class_near_its_view(azimuth, slack, wanted):
    labels, azimuths = torch.tensor([0, 0, 0, 1]), torch.tensor([0, 45, math.nan, 0])
    assert open_bins(labels, azimuths, labels[0], torch.tensor(azimuth), slack).nonzero()[:, 0].tolist() == wanted


def test_calibration_makes_bins_comparable():
    hits, bins = torch.arange(8000) % 2 == 0, torch.arange(8000) // 4000
    responses = (torch.randn(8000) + 2 * hits - 1) * (1 + bins) + 3 * bins
    slopes, offsets = calibrate(responses, bins, hits, 4000, 2).T
    torch.testing.assert_close(slopes, torch.tensor([2.0, 1]), atol=0.2, rtol=0)
    torch.testing.assert_close(-offsets / slopes, torch.tensor([0.0, 3]), atol=0.2, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: WindowSearch(zoom=0),
        lambda: WindowSearch(octave=2.5),
        lambda: HogSettings(descriptor="sift"),
        lambda: HogSettings(rounds=0),
        lambda: KfanSettings(k=3),
    ],
)
def test_unusable_settings_are_named(make):
    with pytest.raises(MvdetError, match=r"(search|hog|kfan)\.\w+="):
        make()
