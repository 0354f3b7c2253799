"""Random assemblies of solids: things that look rendered but belong to no class."""

from random import Random

import torch

from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.mesh_record import Mesh
from mvdet.render.shapes.palette import any_colour, wood
from mvdet.render.shapes.solids import box_mesh, cylinder, ellipsoid, join, painted, torus


def make_clutter(random: Random) -> Mesh:
    """Three to twelve solids that touch. Half of the assemblies are square and symmetric, as products are."""
    materials = [any_colour(random, random.random()) for _ in range(random.randint(2, 4))] + [wood(random)]
    orderly = random.random() < 0.5
    pieces: list[Mesh] = []
    for number in range(random.randint(3, 12)):
        angles = [random.randrange(4) * 90.0 if orderly else random.uniform(0, 360) for _ in range(3)]
        anchor = random.choice(random.choice(pieces).vertices) * 0.8 if pieces else torch.zeros(3)
        solid = _solid(random, random.uniform(0.25, 0.7) if number else 1.0)
        pieces.append(painted(solid.moved(view_to_rotation(torch.tensor(angles)), anchor), random.choice(materials)))
        if orderly and number:
            pieces.append(pieces[-1].moved(torch.diag(torch.tensor([-1.0, 1, 1])), torch.zeros(3)))
    return join(pieces)


def _solid(random: Random, length: float) -> Mesh:
    size = [length, length * random.uniform(0.3, 1), length * random.uniform(0.05, 1)]
    match random.choice(["box", "box", "ellipsoid", "cylinder", "torus", "stick"]):
        case "box":
            return box_mesh(size)
        case "ellipsoid":
            return ellipsoid(size, random.uniform(0, 0.8))
        case "cylinder":
            return cylinder((0, 0, -length / 2), (0, 0, length / 2), size[1] / 2, random.uniform(0.3, 1), sides=20)
        case "torus":
            return torus(length / 2, length * random.uniform(0.02, 0.2))
        case _:
            return cylinder((0, 0, 0), (0, 0, 1.5 * length), random.uniform(0.008, 0.035), sides=random.choice([4, 8]))
