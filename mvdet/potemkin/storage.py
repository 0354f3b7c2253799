"""Potemkin models on disk."""

from pathlib import Path
from typing import Any

import torch

from mvdet.errors import MvdetError
from mvdet.io.model_folder import load_model, save_model
from mvdet.potemkin.blended import BlendedModel
from mvdet.potemkin.layered import LayeredModel
from mvdet.potemkin.model import PotemkinModel

METHOD = "potemkin"
_KINDS: dict[str, type[LayeredModel | BlendedModel]] = {"layered": LayeredModel, "blended": BlendedModel}


def save_potemkin(model: PotemkinModel, folder: Path | str, config: dict[str, Any] | None = None) -> None:
    description = {key: getattr(model, key) for key in ("kind", "category", "part_names", "symmetric", "primitives")}
    save_model(folder, METHOD, description, model.state_dict(), config or {})


def load_potemkin(folder: Path | str, device: torch.device | str = "cpu") -> PotemkinModel:
    saved = load_model(folder)
    if saved.method != METHOD:
        raise MvdetError(f"{folder}: a {saved.method} model makes no virtual views; train one with method={METHOD}")
    description = dict(saved.description)
    try:
        return _KINDS[description.pop("kind")](saved.tensors, **description).to(device)
    except (KeyError, TypeError, AttributeError) as error:
        raise MvdetError(f"{folder}: the model is damaged ({error}); copy it again or retrain") from error
