"""How many wrongly turned meshes alignment restores: each mesh of the benchmark data in turn, among its class."""

import os
import time
from collections import Counter
from pathlib import Path

import torch

from mvdet.render.alignment import misfits
from mvdet.render.axes import object_axes
from mvdet.render.catalogue import load_catalogue

DATA = Path(os.environ.get("MVDET_DATA", "../shared/data"))
MISTAKES = {"on its side": ("x", "z"), "upside down": ("-y", "z"), "facing away": ("y", "-z")}
FEW = 4
"""The classmates in the second trial: the next by name."""


def outcome(meshes: list, mistake: torch.Tensor) -> list[str]:
    """What becomes of the first mesh once it is spoiled, and of any other that is turned."""
    found = misfits([meshes[0].moved(mistake.T, torch.zeros(3)), *meshes[1:]], [False] * len(meshes))
    own = next((misfit for misfit in found if misfit.mesh == 0), None)
    turned = "restored" if own and torch.equal(own.turn, mistake) else "turned otherwise"
    harmed = ["harmed another" for misfit in found if misfit.mesh and misfit.is_clear]
    return [(turned if own.is_clear else "named") if own else "missed", *harmed]


def main() -> None:
    catalogue = load_catalogue(DATA / "cad", align=False)
    for label, name in enumerate(catalogue.names):
        meshes = [m for m, own in zip(catalogue.meshes, catalogue.shapes.labels, strict=True) if own == label]
        start = time.perf_counter()
        named = misfits(meshes, [False] * len(meshes))
        print(f"{name}: {len(named)} of {len(meshes)} named as they are, in {time.perf_counter() - start:.2f} s")
        for size in (len(meshes), FEW + 1):
            groups = [(meshes[first:] + meshes[:first])[:size] for first in range(len(meshes))]
            for mistake, axes in MISTAKES.items():
                counts = Counter(word for group in groups for word in outcome(group, object_axes(*axes)))
                print(f"  among {size}, {mistake}: {dict(counts)}")


if __name__ == "__main__":
    main()
