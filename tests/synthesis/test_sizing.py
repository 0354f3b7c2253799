from dataclasses import replace

import pytest
import torch

from mvdet.pipelines.synthesis import sizing
from mvdet.pipelines.synthesis.plan import Plan
from mvdet.pipelines.synthesis.settings import SynthSettings
from mvdet.render.layout import SceneSettings


@pytest.mark.parametrize(
    ("gigabytes", "changes", "expected"),
    [
        pytest.param(80, {}, 64, id="default"),
        pytest.param(8, {}, 16, id="little_memory"),
        pytest.param(8, {"scene": SceneSettings(groups=60)}, 4, id="many_slots"),
        pytest.param(80, {"scene": SceneSettings(width=64, height=64)}, 256, id="small_images"),
        pytest.param(4, {"scene": SceneSettings(width=4096, height=4096)}, 1, id="large_images"),
        pytest.param(80, {"count": 1}, 1, id="one_scene"),
        pytest.param(80, {"count": 10}, 16, id="few_scenes"),
        pytest.param(80, {"count": 10, "batch": 100}, 100, id="explicit"),
    ],
)
def test_choose_batch_size_on_cuda(monkeypatch, gigabytes, changes, expected):
    monkeypatch.setattr(sizing, "get_total_memory", lambda device: gigabytes * 10**9)
    assert sizing.choose_batch_size(SynthSettings("", **changes), torch.device("cuda")) == expected


def test_resume_key_holds_the_resolved_batch_size(settings, catalogue):
    default = settings("", count=1)
    keys = [Plan(replace(default, batch=batch), catalogue, torch.device("cpu")).key for batch in (None, 4, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_should_compile_counts_pixels():
    assert not sizing.should_compile(1000, SceneSettings())
    assert sizing.should_compile(3000, SceneSettings())
    assert not sizing.should_compile(3000, SceneSettings(width=224, height=224))
