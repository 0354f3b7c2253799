import runpy
from pathlib import Path

import pytest

from mvdet.io.photos import read_photo


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"]


@pytest.fixture
def model(quick_model):
    return str(quick_model)


def test_a_detector_tunes_a_potemkin_model(model):
    losses = example("tune_potemkin")(model, steps=8, side=96)
    assert losses[-1] < losses[0]


def test_descent_finds_a_worse_view_and_light(model, tmp_path):
    first, worst = example("find_failure")(model, str(tmp_path / "failure.png"), steps=6, side=64)
    assert worst < first
    assert read_photo(tmp_path / "failure.png").shape == (3, 64, 128)
