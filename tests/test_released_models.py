"""Models that a release saved must open in every later one. Add an archive for each format version; change none."""

import zipfile
from pathlib import Path

import pytest
import torch

from mvdet import Finder
from mvdet.io.model_folder import FORMAT_VERSION, load_model
from mvdet.pipelines.plugins import import_plugins
from mvdet.potemkin.examples import render_objects
from mvdet.potemkin.storage import load_potemkin
from mvdet.render.shapes.builtin import make_shape

DETECTORS = ["1/feature_maps", "1/dense", "1/hog", "1/kfan", "2/feature_maps", "2/codebook"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for version in range(1, FORMAT_VERSION + 1):
        with zipfile.ZipFile(Path(__file__).with_name("models") / f"format-{version}.zip") as archive:
            archive.extractall(folder / str(version))
    return folder


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_opens_whole_and_detects(released, name, plugin):
    import_plugins([str(plugin)])
    finder, saved = Finder.load(released / name), load_model(released / name)
    assert finder.detector.method == saved.method
    torch.testing.assert_close(dict(finder.detector.state_dict()), saved.tensors, rtol=0, atol=0)
    chair = render_objects(make_shape("chair", 0), torch.tensor([[30.0, 20, 0]]), 160)
    assert finder(chair.pictures[0], threshold=0)


@pytest.mark.parametrize("kind", ["layered", "blended"])
def test_a_potemkin_model_opens_and_turns(released, kind):
    model = load_potemkin(released / f"1/potemkin-{kind}")
    sources = model.prepare(render_objects(make_shape("car", 0), model.bins[:1], 64))
    assert model.kind == kind
    assert model(sources, model.bins[:1] + torch.tensor([10, 0, 0])).alpha.mean() > 0.02
