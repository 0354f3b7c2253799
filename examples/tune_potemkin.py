"""Tune a Potemkin model's skeleton and transforms through a detector's loss.

A model fitted on two views turns chairs only roughly. A detector of chairs knows what one looks like from each side, so
its class and viewpoint losses on the virtual views say how to do better, with no further photo.

python examples/tune_potemkin.py [MODEL]    # a model that knows chairs; by default that of `make demo`
"""

import sys

import torch

from mvdet import Finder
from mvdet.feature_maps.learned.view_bins import encode_views
from mvdet.potemkin.examples import mesh_examples, render_objects
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.render.shapes.builtin import make_shape

TWO_VIEWS = torch.tensor([[30.0, 20, 0], [120, 20, 0]])
WANTED = torch.tensor([[5.0, 20, 0], [55, 20, 0], [70, 20, 0]])


def main(folder: str = "demo/model", steps: int = 30, side: int = 224) -> list[float]:
    """Returns each step's loss."""
    finder = Finder.load(folder, "cpu")
    detector, chair = finder.detector.requires_grad_(False), finder.label("chair")
    model = fit_potemkin(mesh_examples([make_shape("chair", 0)], TWO_VIEWS), PotemkinSettings(steps=0), "chair")
    with torch.no_grad():
        sources = model.prepare(render_objects(make_shape("chair", 1), TWO_VIEWS[:1], side))

    optimiser, losses = torch.optim.Adam([model.skeleton, model.transforms], 0.004), []
    for step in range(steps):
        turned = model(sources, WANTED, torch.zeros(len(WANTED), dtype=torch.long), fill=0.8)
        features = detector.extractor(turned.over(0.8))
        votes = detector.voter.cast(features).votes
        on_chair = torch.nn.functional.adaptive_avg_pool2d(turned.alpha.detach(), features.grid).flatten(1)
        right = votes.classes[..., chair] + (votes.views * encode_views(WANTED)[:, None]).sum(-1)
        loss = -(right * on_chair).sum() / on_chair.sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        if step % 5 == 0 or step == steps - 1:
            print(f"step {step + 1}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
