"""Named trades between speed and accuracy."""

from dataclasses import is_dataclass, replace
from typing import Any

from mvdet.errors import MvdetError

_SEARCHES: dict[str, dict[str, Any]] = {
    "fast": {"levels": [224, 392], "second_looks": 3, "worth_a_look": 0.1, "pose_looks": 0, "comparisons": 3},
    "accurate": {
        "levels": [252, 448, 672, 1344],
        "hypotheses": 48,
        "second_looks": 40,
        "worth_a_look": 0.02,
        "pose_looks": 24,
        "worth_posing": 0.001,
        "comparisons": 32,
    },
}
_LARGER = {"close_scenes": 40_000, "wide_scenes": 2000, "steps": 20_000, "width": 256, "batch_patches": 8192}
_TRAINING: dict[str, dict[str, Any]] = {
    "fast": {"feature_maps": {"search": _SEARCHES["fast"]}, "dense": {"search": _SEARCHES["fast"]}},
    "accurate": {
        "features": {"options": {"backbone": "vit_base_patch14_reg4_dinov2.lvd142m"}},
        "feature_maps": {"learned": _LARGER, "search": _SEARCHES["accurate"]},
        "dense": {"search": _SEARCHES["accurate"]},
    },
}


def presets_of(kind: type) -> dict[str, dict[str, Any]]:
    """The keys that each preset sets in a command's settings."""
    searching = {name: {"search": keys} for name, keys in _SEARCHES.items()}
    return {"TrainSettings": _TRAINING, "DetectSettings": searching}.get(kind.__name__, {})


def with_preset[Settings](settings: Settings, name: str) -> Settings:
    """`TrainSettings` or `DetectSettings`, as `preset=NAME` changes them."""
    presets = presets_of(type(settings))
    if name not in presets:
        raise MvdetError(f"preset={name} is unknown: use {' or '.join(presets) or 'none with this command'}")
    return _overlaid(settings, presets[name])


def _overlaid(old: Any, new: Any) -> Any:
    if is_dataclass(old) and not isinstance(old, type):
        return replace(old, **{key: _overlaid(getattr(old, key), value) for key, value in new.items()})
    return old | new if isinstance(old, dict) else new
