"""Saloons, hatchbacks, vans and pickups."""

from dataclasses import dataclass
from itertools import pairwise
from random import Random

import numpy as np
import torch

from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.shapes.palette import any_colour, material
from mvdet.render.shapes.solids import box_mesh, cylinder, ellipsoid, join, lathe, painted, placed, sheet


@dataclass(frozen=True)
class Build:
    """Sizes in metres. `cabin` runs from 0 at the tail to 1 at the nose."""

    length: float
    width: float
    waist: float
    """the height where the windows start"""
    roof: float
    wheel: float
    """radius"""
    cabin: tuple[float, ...]
    """the foot and the top of the rear window, then the top and the foot of the windscreen"""
    side_windows: int
    open_bed: bool = False


BUILDS = [
    Build(4.6, 1.8, 0.93, 1.42, 0.33, (0.14, 0.28, 0.56, 0.72), 2),
    Build(4.0, 1.74, 0.95, 1.48, 0.31, (0.03, 0.15, 0.56, 0.75), 2),
    Build(4.8, 1.9, 1.13, 1.9, 0.35, (0.02, 0.06, 0.69, 0.83), 3),
    Build(5.2, 1.9, 1.12, 1.75, 0.39, (0.37, 0.4, 0.63, 0.74), 1, open_bed=True),
]
FLOOR = 0.22
RUBBER, STEEL = material((0.1, 0.1, 0.11), 0.15), material((0.75, 0.76, 0.78), 0.7)


def make_car(random: Random) -> Mesh:
    """A car of seven parts: body, cabin, windows, wheels, bumpers, headlamps and tail lamps."""
    base = random.choice(BUILDS)
    length, width, waist, roof, wheel = (
        value * random.uniform(0.95, 1.05) for value in (base.length, base.width, base.waist, base.roof, base.wheel)
    )
    cabin = tuple(share + random.uniform(-0.012, 0.012) for share in base.cabin)
    build = Build(length, width, waist, roof, wheel, cabin, base.side_windows, base.open_bed)
    paint, nose = any_colour(random, random.uniform(0.6, 0.95)), waist * random.uniform(0.78, 0.88)
    pieces = _body(build, nose, paint) + _cabin(random, build, paint) + _wheels(random, build)
    return join(pieces + _ends(random, build, nose, random.choice([paint, RUBBER, STEEL])))


def _body(build: Build, nose: float, paint: Material) -> list[Mesh]:
    """Rounded cross-sections from tail to nose, closed at both ends."""
    shares = [0, 0, 0, 0.015, 0.06, 0.3, build.cabin[3], 0.93, 0.985, 1, 1, 1]
    tops = [build.waist - 0.06] * 3 + [build.waist - 0.02] + [build.waist] * 3 + [nose + 0.06, nose] + [nose - 0.05] * 3
    widths = [0, 0.88, 0.88, 0.95, 1, 1, 1, 0.99, 0.93, 0.85, 0.85, 0]
    rings = []
    for share, top, width in zip(shares, tops, widths, strict=True):
        half = [(0.94, FLOOR), (0.94, FLOOR), (1, FLOOR + 0.12), (1, top - 0.2), (0.97, top - 0.06), (0.88, top)]
        ring = [*half, *[(-x, y) for x, y in reversed(half)], half[0]]
        rings.append([(x * width * build.width / 2, y, (share - 0.5) * build.length) for x, y in ring])
    pieces = [painted(sheet(torch.tensor(rings)), paint, "body")]
    if build.open_bed:
        bed = box_mesh((build.width * 0.8, 0.02, (build.cabin[0] - 0.07) * build.length))
        pieces.append(
            painted(placed(bed, (0, build.waist, (build.cabin[0] / 2 - 0.49) * build.length)), RUBBER, "body")
        )
    return pieces


def _cabin(random: Random, build: Build, paint: Material) -> list[Mesh]:
    """A tapered block with panes just outside its four walls, and two mirrors."""
    tint = random.uniform(0.1, 0.25)
    glass = material((tint * 0.8, tint, tint * 1.2), 1.0)
    z = [(share - 0.5) * build.length for share in build.cabin]
    low, high = build.width * 0.44, build.width * random.uniform(0.34, 0.39)

    def outline(x: float, y: float, rear: float, front: float) -> list[tuple[float, float, float]]:
        return [(x, y, front), (x, y, rear), (-x, y, rear), (-x, y, front), (x, y, front)]

    foot, top = torch.tensor(
        [outline(low, build.waist - 0.02, z[0], z[3]), outline(high, build.roof - 0.04, z[1], z[2])]
    )
    crown = torch.tensor(outline(high - 0.1, build.roof, z[1] + 0.12, z[2] - 0.15))
    pieces = [painted(sheet(torch.stack([top, crown, crown.mean(0).expand(5, 3)])), paint, "cabin")]
    for wall, count in enumerate([build.side_windows, 1, build.side_windows, 1]):
        corners = torch.stack([foot[wall : wall + 2], top[wall : wall + 2]])
        pieces.append(painted(sheet(corners), paint, "cabin"))
        outward = torch.linalg.cross(corners[0, 1] - corners[0, 0], corners[1, 0] - corners[0, 0])
        rows = torch.lerp(corners[0], corners[1], torch.tensor([0.13, 0.92])[:, None, None])
        for start, stop in pairwise(np.linspace(0.04, 0.96, count + 1).tolist()):
            pane = torch.lerp(rows[:, :1], rows[:, 1:], torch.tensor([start + 0.018, stop - 0.018])[:, None])
            pieces.append(painted(sheet(pane + 0.006 * outward / outward.norm()), glass, "windows"))
    for side in (-1, 1):
        place = (side * (low + 0.12), build.waist + 0.07, z[3] - 0.3)
        pieces.append(painted(placed(ellipsoid((0.22, 0.12, 0.08), 0.4), place), paint, "cabin"))
    return pieces


def _wheels(random: Random, build: Build) -> list[Mesh]:
    radius, rim = build.wheel, build.wheel * random.uniform(0.55, 0.7)
    tyre = lathe([(0, -0.22), (radius, -0.22), (radius, -0.03), (radius - 0.04, 0), (0, 0)], sides=20)
    angles = torch.linspace(0, 2 * torch.pi, random.randint(6, 9))[1:].tolist()
    metal = [cylinder((0, 0, 0), (rim * np.cos(angle), rim * np.sin(angle), 0), 0.035, sides=4) for angle in angles]
    metal.append(lathe([(rim + 0.015, 0), (rim, 0.02), (rim - 0.03, 0)], sides=20))
    wheel = join([painted(tyre, RUBBER, "wheels"), painted(join(metal), STEEL, "wheels")])
    axles = -build.length * random.uniform(0.28, 0.31), build.length * random.uniform(0.3, 0.33)
    return [
        wheel.moved(
            torch.tensor([[0.0, 0, side], [0, 1, 0], [-side, 0, 0]]),
            torch.tensor([side * (build.width / 2 + 0.025), radius, z]),
        )
        for side in (-1, 1)
        for z in axles
    ]


def _ends(random: Random, build: Build, nose: float, bumper: Material) -> list[Mesh]:
    """White lamps and a grille at the front, red lamps at the back; bumpers and plates at both."""
    end, squareness = build.length / 2, random.uniform(0.2, 0.8)
    white, red = material((1.0, 0.98, 0.88), 0.9), material((0.85, 0.04, 0.03), 0.8)
    headlamp = ellipsoid((random.uniform(0.26, 0.42), random.uniform(0.14, 0.2), 0.24), squareness)
    tail_lamp = ellipsoid((random.uniform(0.22, 0.46), random.uniform(0.14, 0.26), 0.2), 0.7)
    grille = box_mesh((build.width * random.uniform(0.3, 0.42), random.uniform(0.12, 0.2), 0.04))
    pieces = [painted(placed(grille, (0, nose - 0.17, end)), RUBBER, "body")]
    for side in (-1, 1):
        x, bar = side * build.width * 0.34, ellipsoid((build.width * 0.99, 0.22, 0.5), 0.75)
        pieces += [
            painted(placed(bar, (0, FLOOR + 0.13, side * (end - 0.16))), bumper, "bumpers"),
            painted(placed(headlamp, (x, nose - 0.13, end - 0.07)), white, "headlamps"),
            painted(placed(tail_lamp, (x, build.waist - 0.2, 0.06 - end)), red, "tail lamps"),
        ]
    plate = box_mesh((0.48, 0.11, 0.02))
    pieces.append(painted(placed(plate, (0, FLOOR + 0.14, end + 0.09)), STEEL, "bumpers"))
    return [*pieces, painted(placed(plate, (0, build.waist - 0.3, -end)), STEEL, "body")]
