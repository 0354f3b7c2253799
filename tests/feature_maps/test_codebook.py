import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

from mvdet.feature_maps.codebook.grid import PoseGrid
from mvdet.feature_maps.codebook.harvest import FeatureMapBuilder
from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.feature_maps.codebook.svm import PreFilter
from mvdet.feature_maps.codebook.voter import Codebook, CodebookVoter
from mvdet.feature_maps.settings import FeatureMapSettings, SearchSettings
from mvdet.features.build import FeatureSettings
from mvdet.features.surf import Surf
from mvdet.geometry.boxes import box_of_mask, overlap
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import rotation_angle, view_to_pose
from mvdet.io.records import Annotation, Camera
from mvdet.pipelines.finder import Finder
from mvdet.pipelines.train_detector import train_detector
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.render.backdrops import Backdrops
from mvdet.render.bank import MeshBank
from mvdet.render.catalogue import Catalogue
from mvdet.render.draws import Draws
from mvdet.render.renderer import render
from mvdet.render.shapes.builtin import make_shape

SMALL = CodebookSettings(azimuth_step=20, elevations=[10.0, 25.0], distances=[4.5], words=1500, filtering=False)


@pytest.fixture(scope="module")
def car():
    return Catalogue.of({"car": [make_shape("car", 0)]})


def test_the_grid_is_table_1_and_varies_by_one_percent():
    grid = PoseGrid.of(CodebookSettings())
    assert len(grid) * len(grid.variations) * 3 == 26_244
    torch.testing.assert_close(grid.variations.amax(0), torch.tensor([3.6, 0.4, 0.03]))


def test_suppression_wraps_round_in_azimuth():
    grid, votes = PoseGrid.of(CodebookSettings()), torch.zeros(36, 3, 3)
    votes[0, 1, 1], votes[35, 1, 1], votes[18, 0, 0] = 2, 1, 0.5
    assert sorted(grid.maxima(votes.view(1, -1))[0].unique().tolist()) == [0, 0.5, 2]


def two_word_voter():
    """A word of class 0 seen from cells 3 and 7, and a background word."""
    book = Codebook(
        torch.eye(2),
        torch.tensor([0, 1]),
        torch.tensor([0, 0]),
        torch.tensor([3, 7]),
        torch.tensor([0.3, 0.1]),
        torch.zeros(2, 3),
    )
    return CodebookVoter(book, PreFilter.passing_all(book.words), CodebookSettings())


def test_equations_1_and_2():
    voter, feature = two_word_voter(), normalize(torch.tensor([[[3.0, 1.0]]]), dim=-1)
    near, other = (feature[0] - torch.eye(2)).norm(dim=-1).tolist()
    expected = 1 - math.exp(-(other / near - 1))
    matches = voter.match(feature, torch.tensor([[True]]))
    assert matches[0, 0].tolist() == pytest.approx([expected, 0], abs=1e-5)
    assert voter.vote(matches)[0, 0, [3, 7]].tolist() == pytest.approx([0.75 * expected, 0.25 * expected], abs=1e-5)


def test_a_feature_nearer_to_another_class_or_ambiguous_casts_no_vote():
    features = torch.tensor([[[1.0, 3.0], [1.01, 1.0]]])
    assert not two_word_voter().match(features, torch.ones(1, 2, dtype=torch.bool)).any()


def test_the_svm_separates_a_ring_from_its_centre():
    ring, centre = normalize(torch.randn(400, 2), dim=-1) * 3 + 0.2 * torch.randn(400, 2), 0.7 * torch.randn(800, 2)
    machine = PreFilter.fit(ring[:200], centre[:400], discard=0.6)
    assert (machine.decision(ring[200:]) > 0).float().mean() > 0.97
    assert (machine.decision(centre[400:]) < 0).float().mean() > 0.95
    assert machine(ring[200:]).all()
    assert 1 - machine(centre[400:]).float().mean() == pytest.approx(0.6, abs=0.12)


def test_filtering_keeps_fewer_features_and_balances_views(car):
    backdrops, settings = Backdrops.generated(4), replace(SMALL, views_per_class=2)
    builder = FeatureMapBuilder(Surf(), MeshBank.pack(car.meshes), backdrops, backdrops, settings)
    plain = builder("car", torch.tensor([0]), Draws(0))
    filtered = replace(builder, settings=replace(settings, filtering=True))("car", torch.tensor([0]), Draws(0))
    assert 0 < len(filtered.cells) < 0.15 * len(plain.cells)
    assert (plain.points.abs() <= car.shapes.sizes[0] / 2 + 1e-4).all()
    for feature_map in (plain, filtered):
        totals = feature_map.cells.bincount(feature_map.weights)
        assert totals[totals > 0].tolist() == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.parametrize("features", ["surf", "sift"])
def test_two_cars_in_one_pose_are_both_found_and_posed(car, features, tmp_path):
    search = SearchSettings(levels=[560], hypotheses=4, samples=512, refinements=0)
    recipe = FeatureMapSettings(codebook=SMALL, search=search)
    settings = TrainSettings("unused", features=FeatureSettings(features), feature_maps=recipe)
    train_detector(settings, tmp_path, torch.device("cpu"), car)
    centres = torch.tensor([[-1.1, 0.0, 4.7], [1.1, 0.2, 4.7]])
    rotations = view_to_pose(torch.tensor([[58.0, 12.0, 0.0]] * 2), centres)
    camera = intrinsics(torch.tensor(550.0), torch.tensor([280.0, 140.0]))
    shot = render(MeshBank.pack(car.meshes), torch.tensor([0, 0]), rotations, centres, camera, (280, 560))
    picture, boxes, finder = shot.over(1.0).amin(0), box_of_mask(shot.mask), Finder.load(tmp_path)
    found = sorted(finder(picture, Camera(550, 550, 280, 140), 0)[:2], key=lambda detection: detection.bbox[0])
    for detection, box, rotation, centre in zip(found, boxes, rotations, centres, strict=True):
        x, y, width, height = detection.bbox
        assert overlap(torch.tensor([x, y, x + width, y + height]), box) > 0.7
        assert rotation_angle(torch.tensor(detection.R).view(3, 3), rotation) < 15
        assert (torch.tensor(detection.t) / car.shapes.radii[0] - centre).norm() < 0.7
    (given,) = finder(picture, given=[Annotation("car", found[0].bbox)])
    assert given.azimuth == pytest.approx(58, abs=20)
    assert finder(torch.ones(3, 60, 60), threshold=0) == []
