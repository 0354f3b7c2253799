"""Find the viewpoint and light in which a detector is least sure of a car, by gradient descent through the renderer.

python examples/find_failure.py [MODEL]    # a model that knows cars; by default that of `make demo`
"""

import sys
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from mvdet import Finder
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.photos import write_picture
from mvdet.render.bank import MeshBank
from mvdet.render.lighting import Lights
from mvdet.render.renderer import render
from mvdet.render.shapes.builtin import make_shape

STARTS = torch.tensor([[30.0, 10, 0], [100, 20, 0], [200, 10, 0]])
LOWEST, HIGHEST = torch.tensor([-720.0, -45, -25]), torch.tensor([720.0, 60, 25])
"""The views that `views=upright` trains for."""


def main(folder: str = "demo/model", out: str = "failure.png", steps: int = 30, side: int = 224) -> tuple[float, float]:
    """Draws the start beside the worst case, and returns the belief in each."""
    finder = Finder.load(folder, "cpu")
    detector, car, count = finder.detector.requires_grad_(False), finder.label("car"), len(STARTS)
    bank, index = MeshBank.pack([make_shape("car", 100)]), torch.zeros(count, dtype=torch.long)
    camera, position = intrinsics(torch.tensor(1.6 * side), torch.tensor([side / 2] * 2)), torch.tensor([0.0, 0, 9])
    lights = Lights(torch.zeros(count, 1, 3), torch.ones(count, 1, 3), torch.full((count, 3), 0.15))

    def look(views: Tensor, sun: Tensor) -> tuple[Tensor, Tensor]:
        """The pictures, and the mean log-probability of a car over each one's patches of it."""
        lit = replace(lights, directions=normalize(sun, dim=-1))
        shot = render(bank, index, view_to_rotation(views), position, camera, (side, side), lit)
        features = detector.extractor(shot.over(0.5))
        on_car = adaptive_avg_pool2d(shot.alpha.detach(), features.grid).flatten(1)
        return shot.over(0.5), (detector.voter.cast(features).votes.classes[..., car] * on_car).sum(1) / on_car.sum(1)

    views, sun = STARTS.clone().requires_grad_(), torch.tensor([0.3, -0.6, -0.7]).repeat(count, 1, 1).requires_grad_()
    optimiser, tried = torch.optim.Adam([{"params": [views], "lr": 3}, {"params": [sun], "lr": 0.15}]), []
    for _ in range(steps):
        pictures, beliefs = look(views, sun)
        worst = beliefs.argmin()
        tried.append(
            (beliefs[worst].exp().item(), views[worst].tolist(), sun[worst, 0].tolist(), pictures[worst].detach())
        )
        optimiser.zero_grad()
        beliefs.sum().backward()
        optimiser.step()
        views.data.clamp_(LOWEST, HIGHEST)

    belief, (azimuth, elevation, roll), direction, picture = min(tried, key=lambda attempt: attempt[0])
    write_picture(out, torch.cat([tried[0][-1], picture], -1))
    print(f"The belief falls from {tried[0][0]:.3f} to {belief:.3f}; see {out}")
    print(f"azimuth {azimuth % 360:.0f}°, elevation {elevation:.0f}°, roll {roll:.0f}°")
    print("sun at x {:.1f}, y {:.1f}, z {:.1f}".format(*direction))
    return tried[0][0], belief


if __name__ == "__main__":
    main(*sys.argv[1:])
