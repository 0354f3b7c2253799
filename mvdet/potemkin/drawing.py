"""A picture of a model's skeleton, with a box for each facade."""

from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from mvdet.geometry.camera import box_corners
from mvdet.potemkin.bins import upright_rotation
from mvdet.potemkin.model import PotemkinModel

_SIDES = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
_VIEWS = {"three-quarter": (40, 20, 0), "front": (0, 0, 0), "side": (90, 0, 0), "top": (0, 90, 0)}


def draw_skeleton(model: PotemkinModel, path: Path) -> None:
    skeleton, extents, owners = model.skeleton.detach().cpu(), model.extents.cpu(), model.facade_parts.cpu()
    faces = (skeleton[:, None] + box_corners(torch.full((3,), 2.0)) @ extents.mT)[:, _SIDES].flatten(0, 1)
    colours = colormaps["tab10" if len(model.part_names) <= 10 else "tab20"](owners.numpy() % 20)
    reach = float((faces - skeleton.mean(0)).norm(dim=-1).max())
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (title, view) in zip(figure.subplots(1, len(_VIEWS)), _VIEWS.items(), strict=True):
        rotation = upright_rotation(torch.tensor(view, dtype=torch.float32))
        seen, points = ((values - skeleton.mean(0)) @ rotation.T for values in (faces, skeleton))
        order = seen[..., 2].mean(1).argsort(descending=True)
        shades = colours[order.numpy() // len(_SIDES)]
        axes.add_collection(PolyCollection(seen[order, :, :2].tolist(), facecolors=shades, edgecolors="k", alpha=0.35))
        axes.scatter(points[:, 0], points[:, 1], c=colours, edgecolors="k", zorder=3)
        axes.set(title=title, xlim=(-reach, reach), ylim=(reach, -reach), aspect="equal")
        axes.set_axis_off()
    facades = {owner: facade for facade, owner in enumerate(owners.tolist())}
    handles = [axes.scatter([], [], color=colours[facade]) for facade in facades.values()]
    names = [
        model.part_names[o] + (f" ({model.primitives[f]})" if model.primitives else "") for o, f in facades.items()
    ]
    # Without the escape, matplotlib would read a name between dollar signs as a formula.
    figure.legend(handles, [name.replace("$", r"\$") for name in names], loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)
