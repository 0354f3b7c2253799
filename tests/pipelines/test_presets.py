import pytest
import yaml

from mvdet import DetectSettings, MvdetError, TrainSettings, with_preset
from mvdet.commands.main import main
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.pipelines.presets import presets_of


@pytest.mark.parametrize("name", presets_of(TrainSettings))
def test_a_preset_is_the_same_from_python_and_keys_override_it(name, capsys):
    assert main(["train", f"preset={name}", "feature_maps.search.pose_looks=4", "--cfg", "job"]) == 0
    config, settings = yaml.safe_load(capsys.readouterr().out), with_preset(TrainSettings("model"), name)
    assert config["feature_maps"]["search"] == vars(settings.feature_maps.search) | {"pose_looks": 4}
    assert config["features"] == vars(settings.features)
    assert settings.feature_maps.search.pose_looks != 4


def test_detect_takes_a_presets_search(quick_model, labelled_photos, tmp_path):
    keys = [f"model={quick_model}", f"input={labelled_photos}/images/*00.jpg", f"out={tmp_path / 'out'}"]
    assert main(["detect", "preset=fast", *keys]) == 0
    assert with_preset(DetectSettings("", "", "", search={"zoom": 56}), "fast").search["pose_looks"] == 0
    with pytest.raises(MvdetError, match="fast or accurate"):
        with_preset(DetectSettings("", "", ""), "quick")


def test_the_budget_follows_the_classes_unless_it_is_set():
    part, one, five, many = (LearnedSettings().sized_for_meshes(n) for n in ([1], [9], [9] * 5, [9] * 50))
    assert part.steps < one.steps < five.steps == many.steps
    assert LearnedSettings(steps=7).sized_for_meshes([1]).steps == 7
