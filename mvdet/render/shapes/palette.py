"""Materials for the built-in shapes."""

from colorsys import hsv_to_rgb
from random import Random

import torch

from mvdet.io.mesh_record import Material
from mvdet.render.srgb import to_linear


def material(srgb: tuple[float, float, float], gloss: float, opacity: float = 1.0) -> Material:
    return Material(torch.cat([to_linear(torch.tensor(srgb)), torch.tensor([opacity])]), gloss=gloss)


def any_colour(random: Random, gloss: float) -> Material:
    """A third are greys, as among manufactured things."""
    saturation = random.uniform(0, 0.08) if random.random() < 1 / 3 else random.uniform(0.35, 0.9)
    return material(hsv_to_rgb(random.random(), saturation, random.uniform(0.25, 0.95)), gloss)


def wood(random: Random) -> Material:
    colour = hsv_to_rgb(random.uniform(0.04, 0.1), random.uniform(0.4, 0.7), random.uniform(0.3, 0.85))
    return material(colour, random.uniform(0.2, 0.5))
