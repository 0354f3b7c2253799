"""The class-specific phase: from examples to a model."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.potemkin.bins import turn_between
from mvdet.potemkin.examples import Examples
from mvdet.potemkin.fit_blended import Surface, fit_blended
from mvdet.potemkin.fit_layered import fit_layered
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.potemkin.survey import Survey, choose_examples, make_bins

log = logging.getLogger(__name__)

BLEND_BINS = 5


@torch.enable_grad()
def fit_potemkin(
    examples: Examples,
    settings: PotemkinSettings | None = None,
    category: str = "object",
    seed: int = 0,
    bins: Tensor | None = None,
) -> PotemkinModel:
    """A model of the examples' class, on their device. `bins` (K, 3) replaces those that the settings would give."""
    settings = settings or PotemkinSettings()
    settings.check()
    bins = make_bins(examples.views, settings) if bins is None else bins.to(examples.views)
    chosen = choose_examples(examples.views, examples.labelled.tolist(), examples.instances, bins, settings.exemplars)
    if not chosen:
        raise MvdetError(
            f"{examples.files[0]}: no photo's view is near one in potemkin_fit.views; list their views too"
        )
    survey, generator = Survey.of(examples[chosen], bins), torch.Generator().manual_seed(seed)
    fitted = turn_between(bins[:, None], bins) <= settings.max_turn + 0.5
    symmetric = survey.looks_symmetric() if settings.symmetric is None else settings.symmetric
    labelled, blend = survey.examples.labelled, settings.blend
    if blend is None:
        blend = not labelled.any() or (len(survey.seen) >= BLEND_BINS and survey.looks_solid())
    model: PotemkinModel
    if blend and settings.variant == "multi":
        model = fit_blended(survey, fitted, settings, category, symmetric, generator)
    else:
        model = fit_layered(_with_parts(survey, settings, generator), fitted, settings, category, symmetric, generator)
    # Section 7's second extension: only sources that transform well are used, though each view keeps its best one.
    quality = model.source_quality().detach() * fitted
    best = quality.clone().fill_diagonal_(0).amax(0)
    model.usable = fitted & (quality >= best.clamp(max=settings.min_quality))
    log.info(
        "Potemkin model of %s: %s, %d bins, parts: %s; %s",
        *(category, model.kind, len(bins), ", ".join(model.part_names)),
        "mirrored photos count as the same object" if symmetric else "not taken as symmetric",
    )
    return model


def _with_parts(survey: Survey, settings: PotemkinSettings, generator: torch.Generator) -> Survey:
    """Only examples that have part labels: their own, one for the whole object, or those of the carved solid."""
    examples = survey.examples
    inside = examples.masks > 0.5
    if settings.variant == "global":
        examples = replace(examples, parts=inside.char() - 1, part_names=("whole",))
    elif not examples.labelled.any():
        surface = Surface.of(survey, settings.parts, generator)
        examples = replace(examples, parts=surface.parts[survey.index].where(inside, -1), part_names=surface.part_names)
    return Survey.of(examples[examples.labelled.nonzero()[:, 0].tolist()], survey.bins, "part labels")
