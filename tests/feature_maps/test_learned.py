from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mvdet.detectors.data.batch import Batch
from mvdet.detectors.dense.targets import Targets, patch_targets
from mvdet.feature_maps.background import BackgroundStatistics, load_statistics
from mvdet.feature_maps.learned.network import Votes
from mvdet.feature_maps.learned.templates import CELLS, ViewTemplates
from mvdet.feature_maps.learned.view_bins import BINS, decode_views, encode_views, mirror_bins
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.merge import discount_parts, merge_parts
from mvdet.feature_maps.pose import fit_poses
from mvdet.feature_maps.settings import SearchSettings
from mvdet.feature_maps.zoom import crop
from mvdet.features.base import Features
from mvdet.features.build import BUILT_IN, FeatureSettings, build_extractor
from mvdet.geometry.boxes import overlap
from mvdet.geometry.lens import Lens
from mvdet.geometry.viewpoint import angle_gap, mirror_view, rotation_angle, view_to_rotation
from mvdet.pipelines.demo import built_in_catalogue
from mvdet.render.backdrops import Backdrops
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.render.scenes import SceneMaker
from mvdet.render.views import ViewSettings, sample_views


def decoded(histograms):
    azimuth, elevation, roll = histograms.log().split(BINS)
    return decode_views(azimuth[:, None] + elevation, roll)


@given(st.floats(0, 360), st.floats(-70, 70), st.floats(-180, 180))
def test_view_histograms_round_trip(azimuth, elevation, roll):
    view = torch.tensor([azimuth, elevation, roll])
    assert angle_gap(decoded(encode_views(view)), view).abs().max() < 0.5


def test_a_torn_vote_takes_the_heavier_mode_not_the_mean():
    front, back = encode_views(torch.tensor([[33.0, 5, 0], [213.0, 5, 0]]))
    assert decoded(0.6 * front + 0.4 * back)[0] == pytest.approx(33, abs=0.5)


def test_mirrored_bins_are_the_mirrored_view():
    view = torch.tensor([72.0, 20, -14])
    azimuth, elevation, roll = encode_views(view).split(BINS)
    mirrored = torch.cat([mirror_bins(azimuth, 0), elevation, mirror_bins(roll, 0)])
    torch.testing.assert_close(decoded(mirrored), mirror_view(view), atol=0.5, rtol=0)


def test_templates_find_the_direction_of_new_examples():
    views, patterns = sample_views(ViewSettings(level=0), 620, Draws(0)), torch.randn(3, CELLS**2 * 4)
    cells = (view_to_rotation(views)[:, 2] @ patterns).view(-1, CELLS**2, 4) + 0.5 * torch.randn(620, CELLS**2, 4)
    templates = ViewTemplates(4, 2)
    templates.fit(1, cells[20:], torch.ones(600, CELLS**2, 1), views[20:])
    found = decode_views(300 * templates(cells[None, :20], torch.ones(1, 20, dtype=torch.long))[0], torch.zeros(20, 36))
    assert angle_gap(found, views[:20])[:, :2].abs().median() < 8
    assert not templates(cells[None, :20], torch.zeros(1, 20, dtype=torch.long)).any()


def test_perfect_votes_give_back_each_object_with_its_pose(monkeypatch):
    catalogue = built_in_catalogue(range(2))
    settings = SceneSettings(width=320, height=240, object_size=[0.3, 0.5], occluders=0, halved=0, clutter=0)
    scenes = SceneMaker(catalogue, Backdrops.generated(2), ViewSettings())(4, settings, Draws(1))
    targets = Targets.unpack(patch_targets(Batch.of(scenes), 8))
    belief = torch.nn.functional.one_hot(targets.label, 2) * targets.presence[..., None]
    classes = torch.cat([belief, 1 - belief.sum(-1, keepdim=True)], -1).clamp(min=1e-9).log()
    ones = torch.ones_like(targets.presence)
    views = encode_views(targets.views).log()
    votes = Votes(classes, targets.reach, torch.ones_like(targets.reach), 5 * ones, targets.points, 0.02 * ones, views)
    voter = LearnedVoter(1, 2, 8, [1])
    monkeypatch.setattr(voter.network, "forward", lambda _: votes)
    hypotheses = voter(Features.from_map(torch.zeros(4, 1, 30, 40), (240, 320)), 8)
    alone = (overlap(scenes.boxes[:, None], scenes.boxes[:, :, None]) > 0.3).sum(-1) == 1
    plain = (
        scenes.labelled & alone & (scenes.visible > 0.95) & (scenes.boxes[..., 2:] - scenes.boxes[..., :2] > 30).all(-1)
    ).nonzero()
    assert len(plain) >= 4
    for scene, slot in plain.tolist():
        found = hypotheses[8 * scene : 8 * scene + 8]
        found = found[(overlap(found.boxes, scenes.boxes[scene, slot]) * (found.scores > 0)).argmax()[None]]
        fit = fit_poses(found, Lens(scenes.layout.camera[scene, None]), catalogue.shapes, SearchSettings())
        assert overlap(found.boxes[0], scenes.boxes[scene, slot]) > 0.95
        assert found.labels[0] == scenes.layout.labels[scene, slot]
        assert rotation_angle(fit.rotation[0], scenes.layout.rotation[scene, slot]) < 0.5
        torch.testing.assert_close(fit.translation[0], scenes.layout.translation[scene, slot], rtol=0.01, atol=0.01)
        unmatched = replace(found, weights=found.weights * 0)
        fallback = fit_poses(unmatched, Lens(scenes.layout.camera[scene, None]), catalogue.shapes, SearchSettings())
        assert rotation_angle(fallback.rotation[0], scenes.layout.rotation[scene, slot]) < 10


def test_crops_are_exact_inside_and_grey_outside():
    image = torch.rand(3, 20, 30)
    inside, outside = crop(image, torch.tensor([[4.0, 6, 12, 14], [40, 40, 48, 48]]), 8)
    torch.testing.assert_close(inside, image[:, 6:14, 4:12])
    assert (outside == 0.5).all()


def test_a_part_is_discounted_and_a_neighbour_is_not():
    boxes = torch.tensor([[0.0, 0, 100, 50], [10, 10, 40, 40], [90, 0, 190, 50]])
    scores = discount_parts(boxes, torch.tensor([0.9, 0.8, 0.7]), torch.zeros(3, dtype=torch.long))
    assert scores[[0, 2]].tolist() == pytest.approx([0.9, 0.7])
    assert scores[1] < 0.4


def test_part_fits_merge_into_an_extended_box():
    boxes = torch.tensor([[0.0, 0, 100, 50], [10, 0, 112, 52], [300, 0, 400, 50]])
    labels, rotations = torch.zeros(3, dtype=torch.long), torch.eye(3).expand(3, 3, 3)
    kept, merged = merge_parts(boxes, torch.tensor([0.9, 0.8, 0.5]), labels, rotations)
    assert (kept.tolist(), merged.tolist()) == ([0, 2], [[0, 0, 112, 52], [300, 0, 400, 50]])


def test_background_statistics_reproduce_their_sample(tmp_path):
    sample = torch.cat([0.1 * torch.randn(3000, 4) + 2, 0.3 * torch.randn(1000, 4) - 2])
    BackgroundStatistics.fit(sample, 4, Draws(0)).save(tmp_path, FeatureSettings("mine"))
    statistics = load_statistics(str(tmp_path), FeatureSettings("mine"), torch.device("cpu"))
    drawn = statistics.sample(statistics.choose(4000, Draws(1)), Draws(2))
    assert (drawn[:, 0] > 0).float().mean() == pytest.approx(0.75, abs=0.03)
    assert drawn[drawn[:, 0] < 0].std() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("name", BUILT_IN)
def test_statistics_ship_for_each_built_in_extractor(name):
    statistics = load_statistics(None, FeatureSettings(name), torch.device("cpu"))
    assert statistics.words.shape[1] == build_extractor(FeatureSettings(name)).dimensions
