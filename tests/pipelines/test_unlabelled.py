import json
import shutil

import pytest
import torch

from mvdet import DataSettings, Finder, TrainSettings
from mvdet.commands.main import main
from mvdet.detectors.dense import adapt
from mvdet.detectors.dense.fit import VoteFit
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.objects import Objects
from mvdet.feature_maps.settings import FeatureMapSettings
from mvdet.features.build import FeatureSettings
from mvdet.io.model_folder import load_model
from mvdet.io.photos import find_photos, write_picture
from mvdet.io.sets import open_set
from mvdet.pipelines.gather import gather
from mvdet.pipelines.training import pseudo_labels
from mvdet.pipelines.training.pseudo_labels import pseudo_labelled, unlabelled_photos
from mvdet.render.layout import SceneSettings


@pytest.fixture
def photos(labelled_photos, tmp_path):
    (tmp_path / "own").mkdir()
    for file in find_photos(labelled_photos)[:4]:
        shutil.copy(file, tmp_path / "own")
    return tmp_path / "own"


@pytest.fixture
def credulous(monkeypatch):
    """A model as small as these is sure of nothing."""
    for name in ("SURE", "AGREED", "DOUBT"):
        monkeypatch.setattr(pseudo_labels, name, -1)


@pytest.fixture
def train(quick_training, photos, tmp_path):
    def run(*keys, out="model"):
        return main(["train", *quick_training, f"data.unlabelled={photos}", *keys, f"out={tmp_path / out}"])

    return run


def changed(first, second):
    ours, theirs = load_model(first).tensors, load_model(second).tensors
    return {".".join(name.split(".")[:2]) for name in ours if not ours[name].equal(theirs[name])}


def test_geometry_decides_which_detections_are_examples(quick_model, photos, monkeypatch):
    finder, boxes = Finder.load(quick_model), torch.tensor([[10.0, 10, 60, 50]]).expand(4, 4)
    scores, agreement = torch.tensor([[0.9, 0.9, 0.3, 1e-5], [0.9, 0.1, 0.9, 0.9]])
    seen = Objects(torch.zeros(4, dtype=torch.long), scores, boxes, torch.ones(4, 3), agreement=agreement)
    answers = iter([seen[1:], seen, seen[3:], seen[3:]])
    monkeypatch.setattr(finder.detector, "batch", lambda *_: [next(answers)])
    showing, other = pseudo_labelled(unlabelled_photos(str(photos), [], 0), finder, finder.classes)
    assert [label.difficult for label in showing.annotations] == [False, True, True]
    assert [label.difficult for label in other.annotations] == [True, True]
    assert [(bool(label.mask), label.azimuth) for label in showing.annotations] == [(True, 1), *[(False, None)] * 2]


def test_outlines_have_the_size_of_a_large_photo(quick_model, credulous, tmp_path):
    write_picture(tmp_path / "large.png", torch.rand(3, 301, 2500, generator=torch.Generator().manual_seed(0)))
    finder = Finder.load(quick_model)
    (photo,) = pseudo_labelled(unlabelled_photos(str(tmp_path), [], 0), finder, finder.classes)
    assert {label.mask().shape for label in photo.annotations} == {(301, 2500)}


def test_labelled_photos_are_not_labelled_again(labelled_photos):
    labelled = open_set(labelled_photos).photos
    rest = unlabelled_photos(str(labelled_photos), labelled[:25], 0)
    assert [photo.path for photo in rest] == [photo.path for photo in labelled[25:]]
    assert not any(photo.annotations for photo in rest)


def test_training_adapts_and_saves_its_labels(train, quick_model, credulous, photos, tmp_path, caplog):
    (photos / "bad.jpg").write_bytes(b"\xff\xd8 cut short")
    assert train() == 3
    labels = tmp_path / "model/unlabelled.json"
    assert len(open_set(labels, images=photos).photos) == 4
    inferred = {tuple(row["inferred"]) for row in json.loads(labels.read_text())["annotations"]}
    assert inferred == {("bbox", "segmentation", "azimuth", "elevation", "roll")}
    assert changed(tmp_path / "model", quick_model) == {"voter.network"}
    assert "bad.jpg" in caplog.text


def test_where_nothing_is_confirmed_the_model_is_that_of_the_meshes(train, quick_model, tmp_path, caplog):
    assert train() == 0
    assert not changed(tmp_path / "model", quick_model)
    assert "Confirmed in 0 of 4 photos" in caplog.text


def test_a_run_killed_while_adapting_resumes_to_the_same_model(train, credulous, tmp_path, monkeypatch):
    monkeypatch.setattr(adapt, "STEPS", 0.5)
    assert train(out="unbroken") == 0
    step, calls = VoteFit.training_step, []

    def dying(self, batch, index):
        calls.append(1)
        if len(calls) == 12 + 3:
            raise MemoryError
        return step(self, batch, index)

    monkeypatch.setattr(VoteFit, "training_step", dying)
    assert (train(), train()) == (1, 0)
    assert len(calls) == 12 + 3 + 6
    assert not changed(tmp_path / "model", tmp_path / "unbroken")


def test_another_model_can_label_for_a_dense_one(quick_dense, quick_model, credulous, photos, tmp_path):
    keys = ["train", *quick_dense, "data.shots=2", f"infer.model={quick_model}"]
    assert main([*keys, f"out={tmp_path / 'plain'}"]) == 0
    assert main([*keys, f"data.unlabelled={photos}", f"out={tmp_path / 'adapted'}"]) == 0
    assert changed(tmp_path / "plain", tmp_path / "adapted") == {"voter.network"}


def test_a_data_module_gets_the_photos_from_a_labeller_of_its_own(quick_model, cad_folder, credulous, photos, tmp_path):
    scene = SceneSettings(width=96, height=96)
    learned = LearnedSettings(close=scene, close_scenes=8, wide_scenes=0, steps=2, width=16, batch_patches=512)
    recipe = FeatureMapSettings(learned=learned, search=Finder.load(quick_model).detector.search, atlas_views=0)
    data = DataSettings(cad=str(cad_folder), unlabelled=str(photos))
    settings = TrainSettings("unused", data, features=FeatureSettings("patches"), feature_maps=recipe)
    mixture = gather(settings, tmp_path, torch.device("cpu"))
    assert mixture.shares == pytest.approx({"unlabelled": 0.8 / 3.3, "cad": 2.5 / 3.3})
    assert len(mixture.sources["unlabelled"]) == 4


def test_without_meshes_it_is_refused(quick_dense, photos, tmp_path, capsys):
    assert main(["train", *quick_dense, f"data.unlabelled={photos}", f"out={tmp_path / 'model'}"]) == 1
    assert "give data.cad" in capsys.readouterr().err
