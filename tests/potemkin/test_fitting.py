from dataclasses import replace

import pytest
import torch

from mvdet.errors import MvdetError
from mvdet.io.mesh_record import Material
from mvdet.potemkin.examples import mesh_examples, render_objects
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.potemkin.survey import Survey
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.shapes.solids import box_mesh, join, painted, placed

QUICK = PotemkinSettings(steps=0, cache=None)


@pytest.fixture(scope="module")
def two_views(ring):
    return mesh_examples([make_shape("chair", 0)], ring[[1, 4]])


def error_of(model, real, sources, targets):
    def centred(objects, views):
        return model.draw(model.prepare(objects), views, size=(64, 64), fill=0.9).over(1)

    real = real if len(model.part_names) > 1 else replace(real, parts=None)
    return (centred(real[sources], real.views[targets]) - centred(real[targets], real.views[targets])).abs().mean()


def test_two_views_give_the_skeleton_and_the_primitives(two_views):
    model, mesh = fit_potemkin(two_views, QUICK), make_shape("chair", 0)
    corners = [mesh.vertices[mesh.faces[mesh.face_parts == part].flatten()] for part in range(6)]
    truth = torch.stack([(points.amax(0) + points.amin(0)) / 2 for points in corners])
    truth, found = (points - points.mean(0) for points in (truth, model.skeleton.detach()))
    assert (found / found.norm() - truth / truth.norm()).norm() < 0.12
    assert model.primitives[0] == "flat 0/0"
    assert model.primitives[1] in ("flat 0/90", "flat 90/90")
    assert all(name in ("stick 0/0", "stick 90/0") for name in model.primitives[2:])
    assert model.bins[:, 0].tolist() == [30, 120, 75]


def test_multi_beats_basic_beats_global(two_views, ring):
    real, sources = render_objects(make_shape("chair", 0), ring[:6], 128), torch.tensor([1, 1, 2, 4, 4, 5])
    settings, targets = replace(QUICK, views=ring[:6, :2].tolist()), torch.tensor([0, 2, 1, 3, 5, 4])
    models = [fit_potemkin(two_views, replace(settings, variant=name)) for name in ("multi", "basic", "global")]
    multi, basic, whole = (error_of(model, real, sources, targets) for model in models)
    assert multi < basic < whole
    assert set(models[1].primitives) == {"flat 0/0"}


def test_a_basis_limits_the_primitives(two_views):
    assert len(set(fit_potemkin(two_views, replace(QUICK, basis=2)).primitives)) <= 2


@pytest.mark.parametrize("kind", ["chair", "car"])
def test_descent_fits_the_real_views_better(kind, ring):
    mesh, sources = make_shape(kind, 0), torch.tensor([1, 1, 2, 4])
    examples, real = mesh_examples([mesh], ring[:5]), render_objects(mesh, ring[:5], 128)
    before, after = (fit_potemkin(examples, replace(QUICK, steps=steps)) for steps in (0, 80))
    assert after.kind == {"chair": "layered", "car": "blended"}[kind]
    targets = torch.tensor([0, 2, 1, 3])
    assert error_of(after, real, sources, targets) < 0.95 * error_of(before, real, sources, targets)


def test_the_same_seed_gives_the_same_model(ring):
    examples = mesh_examples([make_shape("car", 0)], ring[[0, 3]], labelled=False)
    with torch.no_grad():
        first, second = (fit_potemkin(examples, replace(QUICK, steps=5)).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert all(value.isfinite().all() for value in first.values())


def test_a_part_that_no_view_shows_does_no_harm(two_views):
    model = fit_potemkin(replace(two_views, part_names=(*two_views.part_names, "arm")), replace(QUICK, steps=4))
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert model.extents[-1].abs().max() < 0.01


def test_parts_transfer_to_an_unseen_chair(chairs):
    model, real = chairs
    found = model.prepare(replace(real, parts=None)).parts
    assert (found == real.parts)[real.masks].float().mean() > 0.94
    assert ((found >= 0) == real.masks).all()


def test_an_edge_on_source_is_not_used(two_views, ring):
    usable = fit_potemkin(two_views, replace(QUICK, views=ring[:6, :2].tolist())).usable
    assert usable[2, 3] and usable[1, 2]
    assert not usable[3, 2]


def test_symmetry_needs_evidence(ring):
    lopsided = join([painted(box_mesh((1, 1, 2)), Material()), placed(box_mesh((0.6, 1.5, 0.6)), (0.8, 0.6, 0.6))])

    def symmetric(mesh, views):
        return Survey.of(mesh_examples([mesh], views), views).looks_symmetric()

    assert symmetric(make_shape("car", 0), ring)
    assert not symmetric(lopsided, ring)
    assert not symmetric(make_shape("car", 0), ring[:4])


def test_views_on_one_axis_are_refused():
    examples = mesh_examples([make_shape("chair", 0)], torch.tensor([(90.0, 0, 0), (270, 0, 0)]))
    with pytest.raises(MvdetError, match=r"chair-0: .*one axis"):
        fit_potemkin(examples, QUICK)


@pytest.mark.parametrize("change", [{"variant": "best"}, {"views": [[0.0], [1.0]]}, {"parts": 0}, {"steps": -1}])
def test_bad_settings_are_named(two_views, change):
    with pytest.raises(MvdetError, match=f"potemkin_fit.{next(iter(change))}="):
        fit_potemkin(two_views, replace(QUICK, **change))
