"""Make an extractor from its name and options."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from mvdet.errors import MvdetError
from mvdet.features.base import Extractor

BUILT_IN = ("dino", "sift", "surf")


@dataclass(frozen=True)
class FeatureSettings:
    name: str = "dino"
    """A built-in extractor, or the name that your own subclass of `Extractor` registered."""
    options: dict[str, Any] = field(default_factory=dict)
    """The arguments of its constructor."""


def build_extractor(settings: FeatureSettings) -> Extractor:
    """The extractor, without pretrained weights. Nothing outside mvdet is imported."""
    if settings.name in BUILT_IN:
        import_module(f"mvdet.features.{settings.name}")
    if settings.name not in Extractor.registry:
        known = ", ".join(sorted({*BUILT_IN, *Extractor.registry}))
        raise MvdetError(
            f"unknown feature extractor {settings.name!r}: use one of {known}, "
            "or name the module that defines it with plugins=[MODULE]"
        )
    try:
        extractor = Extractor.registry[settings.name](**settings.options)
    except TypeError as error:
        raise MvdetError(f"features.options do not suit {settings.name}: {error}") from error
    extractor.options = settings.options
    return extractor


def settings_of(extractor: Extractor) -> FeatureSettings:
    return FeatureSettings(extractor.name, dict(extractor.options))
