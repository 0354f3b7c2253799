import pytest
import torch

from mvdet.potemkin.examples import mesh_examples, render_objects
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.render.shapes.builtin import make_shape

RING = torch.tensor([(30.0 * step, 20.0, 0.0) for step in range(12)])


@pytest.fixture(scope="package")
def ring():
    return RING


@pytest.fixture(scope="package")
def chairs():
    """A layered model of three chairs, and an unseen chair from each bin."""
    examples = mesh_examples([make_shape("chair", seed) for seed in range(3)], RING)
    model = fit_potemkin(examples, PotemkinSettings(steps=30, cache=None), "chair")
    return model, render_objects(make_shape("chair", 100), RING, 160)


@pytest.fixture(scope="package")
def cars():
    """A blended model of one car without part labels, and an unseen car from each bin."""
    examples = mesh_examples([make_shape("car", 0)], RING, labelled=False)
    model = fit_potemkin(examples, PotemkinSettings(steps=60, cache=None), "car")
    seen = render_objects(make_shape("car", 3), RING, 160)
    return model, type(seen)(seen.pictures, seen.masks, seen.views)


@pytest.fixture(params=["chairs", "cars"])
def either(request):
    return request.getfixturevalue(request.param)
