"""The built-in shapes, by name."""

from dataclasses import replace
from random import Random

from mvdet.errors import MvdetError
from mvdet.io.mesh_record import Mesh
from mvdet.render.shapes.car import make_car
from mvdet.render.shapes.chair import make_chair
from mvdet.render.shapes.clutter import make_clutter
from mvdet.render.shapes.solids import centred

MAKERS = {"car": make_car, "chair": make_chair, "clutter": make_clutter}


def make_shape(kind: str, seed: int) -> Mesh:
    """One shape of a kind, the same for the same seed: in metres, centred on its box, +Y up and facing +Z."""
    if kind not in MAKERS:
        raise MvdetError(f"There is no built-in shape '{kind}': choose from {', '.join(MAKERS)}.")
    name = f"{kind}-{seed}"
    return replace(centred(MAKERS[kind](Random(name))), name=name)
