"""Four-legged chairs."""

from random import Random

import torch

from mvdet.geometry.viewpoint import ray_rotation
from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.shapes.palette import any_colour, wood
from mvdet.render.shapes.solids import box_mesh, cylinder, ellipsoid, join, painted, placed


def make_chair(random: Random) -> Mesh:
    """A chair of six parts: the back, the seat and four legs. Its left is +X."""
    width, depth, height = random.uniform(0.38, 0.52), random.uniform(0.38, 0.5), random.uniform(0.4, 0.5)
    thickness, radius = random.uniform(0.025, 0.07), random.uniform(0.015, 0.03)
    frame = wood(random) if random.random() < 0.6 else any_colour(random, 0.6)
    cover = frame if random.random() < 0.45 else any_colour(random, 0.15)
    sides, splay, taper = random.choice([4, 12]), random.uniform(0, 0.05), random.uniform(0.6, 1)
    x, z = width / 2 - radius, depth / 2 - radius

    lean = ray_rotation(torch.tensor([0, random.uniform(0.02, 0.25), 1]))
    back = _back(random, x, radius, sides, frame, cover).moved(lean, torch.tensor([0, height - thickness / 2, -z]))
    seat = [painted(placed(box_mesh((width, thickness, depth)), (0, height - thickness / 2, 0)), frame, "seat")]
    if cover is not frame:
        cushion = ellipsoid((width, random.uniform(0.04, 0.09), depth), squareness=0.75)
        seat.append(painted(placed(cushion, (0, height, 0.005)), cover, "seat"))
    legs = [
        painted(
            cylinder((i * x, height - thickness, k * z), (i * (x + splay), 0, k * (z + splay)), radius, taper, sides),
            frame,
            f"{end} {side} leg",
        )
        for end, k in [("front", 1), ("rear", -1)]
        for side, i in [("left", 1), ("right", -1)]
    ]
    return join([back, *seat, *legs])


def _back(random: Random, x: float, radius: float, sides: int, frame: Material, cover: Material) -> Mesh:
    """An upright back that stands on the origin, between posts at ±x."""
    height, rail = random.uniform(0.36, 0.6), random.uniform(0.04, 0.1)

    def board(y: float, tall: float) -> Mesh:
        return placed(box_mesh((2 * x, tall, radius)), (0, y, 0))

    bars = [cylinder((side, 0, 0), (side, height, 0), radius, sides=sides) for side in (-x, x)]
    bars.append(board(height - rail / 2, rail))
    panels = []
    match random.choice(["ladder", "spindles", "cross", "panel", "padded"]):
        case "ladder":
            count = random.randint(2, 4)
            bars += [board((height - rail / 2) * step / count, rail * 0.7) for step in range(1, count)]
        case "spindles":
            places = torch.linspace(-x, x, random.randint(5, 8))[1:-1].tolist()
            bars += [cylinder((at, 0, 0), (at, height - rail, 0), radius / 2, sides=sides) for at in places]
        case "cross":
            bars += [cylinder((side, 0.05, 0), (-side, height - rail, 0), radius * 0.7, sides=4) for side in (-x, x)]
        case "panel":
            tall = random.uniform(0.4, 1) * (height - rail)
            panels.append(board(height - rail - tall / 2, tall))
        case _:
            tall = random.uniform(0.6, 0.95) * height
            panels.append(placed(ellipsoid((2 * x + radius, tall, 0.07), 0.75), (0, height + 0.01 - tall / 2, radius)))
    return join([painted(bar, frame, "back") for bar in bars] + [painted(panel, cover, "back") for panel in panels])
