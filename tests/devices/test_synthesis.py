import io
from dataclasses import fields, replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from mvdet.io.sets import open_set
from mvdet.io.writers.bop import BopWriter
from mvdet.io.writers.coco import CocoWriter
from mvdet.pipelines.synthesis import jpeg, run
from mvdet.pipelines.synthesis.bop_geometry import compute_geometry
from mvdet.pipelines.synthesis.cad_scenes import CadScenes
from mvdet.pipelines.synthesis.download import download_scenes
from mvdet.pipelines.synthesis.settings import SynthSettings
from mvdet.pipelines.synthesis.streams import copy_to_host, overlap_downloads
from mvdet.render.backdrops import Backdrops
from mvdet.render.catalogue import Catalogue
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.render.shapes.builtin import make_shape
from mvdet.utils.compilation import set_compilation
from tests.devices.checks import count_ops

SCENE = SceneSettings(width=96, height=64, object_size=[0.4, 0.9], stretch=0)


@pytest.fixture(scope="module")
def catalogue():
    names = ("car", "chair")
    return Catalogue.of({name: [make_shape(name, 0)] for name in names}, {name: [torch.eye(3)] for name in names})


@pytest.fixture(scope="module")
def backdrops():
    return Backdrops.generated(count=2)


@pytest.fixture(scope="module")
def source(catalogue, backdrops):
    return CadScenes(catalogue, backdrops, SCENE)


@pytest.fixture(autouse=True)
def disable_compilation():
    with set_compilation(False):
        yield


def move_scenes(scenes, device):
    return replace(scenes, **{field.name: getattr(scenes, field.name).to(device) for field in fields(scenes)})


def test_download_scenes_dispatches_the_same_ops_for_any_batch_size(source, tmp_path):
    writer = CocoWriter(tmp_path, source.classes)
    small, large = (source.maker(count, SCENE, Draws(0)) for count in (2, 64))
    expected = count_ops(lambda: list(download_scenes(source, small, writer, with_parts=True)))
    actual = count_ops(lambda: list(download_scenes(source, large, writer, with_parts=True)))
    assert actual == expected


def test_bop_geometry_dispatches_the_same_ops_for_any_batch_size(source, monkeypatch):
    def render_empty_masks(mesh_indices, *arguments, **options):
        return SimpleNamespace(mask=torch.zeros(len(mesh_indices), SCENE.height, SCENE.width, dtype=torch.bool))

    close_ups = replace(SCENE, object_size=[1.5, 2.0])
    batches = [source.maker(count, close_ups, Draws(0), with_depth=True) for count in (2, 64)]
    monkeypatch.setattr(source.maker, "render", Mock(side_effect=render_empty_masks))
    expected, actual = (count_ops(partial(compute_geometry, source, scenes, spans=[])) for scenes in batches)
    assert actual == expected
    assert source.maker.render.call_count == 2


def test_download_scenes_on_device_matches_cpu_samples(catalogue, backdrops, source, device, tmp_path):
    scenes = source.maker(6, SCENE, Draws(0), with_depth=True)
    writer = BopWriter(tmp_path, source.classes, quality=92, models=[])
    device_source = CadScenes(catalogue, backdrops, SCENE, device=device)
    actual_samples = download_scenes(device_source, move_scenes(scenes, device), writer, with_parts=True)
    expected_samples = download_scenes(source, scenes, writer, with_parts=True)
    for actual, expected, sample in zip(actual_samples, expected_samples, source.samples(scenes), strict=True):
        pixels = np.asarray(actual.image.convert("RGB"), int)
        assert np.abs(pixels - sample.picture.permute(1, 2, 0).numpy()).max() <= 1
        assert np.array_equal(actual.instance_map, sample.objects.numpy())
        assert actual.annotations == sample.annotations
        assert actual.masks == expected.masks
        torch.testing.assert_close(actual.geometry.depth, expected.geometry.depth)
        assert torch.equal(actual.geometry.silhouettes, expected.geometry.silhouettes)
        assert actual.geometry.areas == pytest.approx(expected.geometry.areas, rel=0.05)
        np.testing.assert_allclose(actual.geometry.boxes, expected.geometry.boxes, atol=3)


@pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")
def test_encode_on_device_round_trips_each_image(device):
    gradient = torch.linspace(0, 1, 50).expand(30, 50)
    images = torch.rand(5, 3, 1, 1) * gradient
    files = jpeg.encode_on_device(images.to(device, memory_format=torch.channels_last), quality=92)
    decoded = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])
    assert np.abs(decoded - 255 * images.permute(0, 2, 3, 1).numpy()).mean() < 2


def test_overlap_downloads_queues_the_next_item_first(device):
    events = []

    def compute(index):
        events.append(f"compute {index}")
        return index, torch.ones(1 << 20, device=device).cumsum(0) * index

    def download(item):
        events.append(f"download {item[0]}")
        return float(copy_to_host(item[1])[-1])

    assert list(overlap_downloads(download, map(compute, range(3)), device)) == [0, 1 << 20, 2 << 20]
    assert events == ["compute 0", "compute 1", "download 0", "compute 2", "download 1", "download 2"]


def test_pipelined_synthesis_on_device_matches_cpu(catalogue, backdrops, device, tmp_path, monkeypatch):
    monkeypatch.setattr(Backdrops, "generated", lambda seed: backdrops)
    settings = SynthSettings(str(tmp_path / "expected"), count=7, batch=2, scene=SCENE, device="cpu", shards=1)
    expected_images = open_set(run.synthesise(settings, catalogue).path).photos
    monkeypatch.setattr(run, "PIPELINED_DEVICE_TYPES", (device.type,))
    settings = replace(settings, out=str(tmp_path / "actual"), device=device.type)
    actual_images = open_set(run.synthesise(settings, catalogue).path).photos
    assert len(actual_images) == 7
    for actual, expected in zip(actual_images, expected_images, strict=True):
        pixels = [np.asarray(Image.open(image.path), float) for image in (actual, expected)]
        assert np.abs(pixels[0] - pixels[1]).mean() < 12  # The sensor noise may differ between devices.
        masks = [sum(annotation.mask() for annotation in image.annotations) for image in (actual, expected)]
        assert np.mean(masks[0] != masks[1]) < 0.01
