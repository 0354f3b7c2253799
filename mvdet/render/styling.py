"""Domain randomisation of light and materials, so that nothing is learned from how one mesh happens to look."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from mvdet.render.draws import Draws
from mvdet.render.lighting import Lights, Paint
from mvdet.utils.device import copy_to_device

ENVIRONMENT_SIZE = 56
BACKGROUND_TINT_WEIGHT = 0.25
LIGHT_DIRECTION_MEANS = ((0.0, 0.0, -0.4), (0.0, 0.0, -1.0))
LIGHT_DIRECTION_STD = 0.7
LIGHT_COLOUR_STD = 0.06
SUN_POWER_RANGE = (0.2, 1.4)
FILL_POWER_RANGE = (0.0, 0.3)
AMBIENT_RANGE = (0.2, 0.9)

MAX_DARK_VALUE = 0.06
MIN_CHROMATIC_SATURATION = 0.4
DARK_REPAINT_PROBABILITY = 0.1
CHROMATIC_REPAINT_PROBABILITY = 0.85
GREY_REPAINT_PROBABILITY = 0.5
SHARED_COLOUR_PROBABILITY = 0.75
GLASS_DARKENING_RANGE = (0.02, 0.5)
GLASS_OPACITY_RANGE = (0.4, 0.95)
GLASS_GLOSS = 0.9
RELATIVE_GLOSS_RANGE = (0.6, 1.0)
PATTERN_PROBABILITY = 0.4
MAX_ROOT_PATTERN_STRENGTH = 0.8

WARM_HUE_PROBABILITY = 0.45
WARM_HUE_RANGE = (-0.02, 0.11)
SATURATION_RANGE = (0.2, 0.95)
GREY_PROBABILITY = 0.45
GREY_SATURATION_FACTOR = 0.1
VALUE_RANGE = (0.1, 0.98)
DISPLAY_GAMMA = 2.2


def random_lights(up: Tensor, backdrops: Tensor, draws: Draws) -> Lights:
    """A sun, a fill light and a sky that suit `backdrops` (B, 3, H, W), whose ground faces `up` (B, 3)."""
    count = len(up)
    environment = adaptive_avg_pool2d(backdrops, ENVIRONMENT_SIZE)
    mean = environment.mean((2, 3))
    tint = 1 - BACKGROUND_TINT_WEIGHT + BACKGROUND_TINT_WEIGHT * mean / mean.mean(1, keepdim=True).clamp(min=0.05)
    directions = LIGHT_DIRECTION_STD * draws.normal(count, 2, 3) + torch.tensor(LIGHT_DIRECTION_MEANS)
    power = torch.cat([draws.uniform(*SUN_POWER_RANGE, count, 1, 1), draws.uniform(*FILL_POWER_RANGE, count, 1, 1)], 1)
    colours = power * (1 + LIGHT_COLOUR_STD * draws.normal(count, 2, 3))
    return Lights(
        directions=normalize(copy_to_device(directions, up.device) + up[:, None], dim=-1),
        colours=copy_to_device(colours, up.device) * tint[:, None],
        ambient=copy_to_device(draws.log_uniform(*AMBIENT_RANGE, count, 1), up.device) * tint,
        environment=environment,
        up=up,
    )


def random_paint(own: Paint, repaint: Tensor, patterns: Tensor, draws: Draws) -> Paint:
    """New finishes for the instances where `repaint` (B,) or (B, K) is set.

    Dark materials mostly stay dark: tyres, grilles and gaps are much of what a class looks like.

    Args:
        own: The instances' own materials.
        repaint: Which instances may get new colours.
        patterns: (B, 3, h, w) images that give grain and markings.
        draws: The random stream.
    """
    material_shape = (*own.gloss.shape, 1)
    instance_shape = (*repaint.shape, 1, 1)

    def sample_uniform(low: float, high: float, shape: tuple[int, ...]) -> Tensor:
        return copy_to_device(draws.uniform(low, high, *shape), repaint.device)

    rgb, opacity = own.colours.split(3, -1)
    is_glass = opacity < 1
    value = rgb.amax(-1, keepdim=True)
    is_chromatic = value - rgb.amin(-1, keepdim=True) > MIN_CHROMATIC_SATURATION * value
    probability = torch.where(is_chromatic, CHROMATIC_REPAINT_PROBABILITY, GREY_REPAINT_PROBABILITY)
    probability = probability.where(value >= MAX_DARK_VALUE, DARK_REPAINT_PROBABILITY)
    is_changed = (sample_uniform(0, 1, material_shape) < probability) & repaint[..., None, None] & ~is_glass
    is_shared = sample_uniform(0, 1, material_shape) < SHARED_COLOUR_PROBABILITY
    shared_noise = sample_uniform(0, 1, (*instance_shape[:-1], 5))
    colours = _compute_colours(shared_noise.where(is_shared, sample_uniform(0, 1, (*material_shape[:-1], 5))))
    rgb = colours.where(is_changed, rgb)
    # Real windows show a dark cabin and reflections, whatever tint the mesh gives them.
    is_darkened = is_glass & repaint[..., None, None]
    darkening = copy_to_device(draws.log_uniform(*GLASS_DARKENING_RANGE, *instance_shape), repaint.device)
    rgb = (rgb * darkening).where(is_darkened, rgb)
    opacity = opacity.maximum(sample_uniform(*GLASS_OPACITY_RANGE, instance_shape)).where(is_darkened, opacity)
    gloss = sample_uniform(0, 1, instance_shape) * sample_uniform(*RELATIVE_GLOSS_RANGE, material_shape)
    has_pattern = is_changed & (sample_uniform(0, 1, instance_shape) < PATTERN_PROBABILITY)
    strength = has_pattern * sample_uniform(0, MAX_ROOT_PATTERN_STRENGTH, material_shape).square()
    return Paint(
        colours=torch.cat([rgb, opacity], -1),
        gloss=gloss.where(~is_glass, GLASS_GLOSS)[..., 0],
        pattern=patterns,
        pattern_strength=strength[..., 0],
    )


def _compute_colours(noise: Tensor) -> Tensor:
    """Linear RGB (..., 3) from uniform `noise` (..., 5). Made things are mostly grey, then warm, then of any hue."""
    warmth, hue, greyness, saturation, value = noise.split(1, -1)
    hue = _scale_to_range(hue, WARM_HUE_RANGE).where(warmth < WARM_HUE_PROBABILITY, hue)
    saturation = _scale_to_range(saturation, SATURATION_RANGE)
    saturation = (GREY_SATURATION_FACTOR * saturation).where(greyness < GREY_PROBABILITY, saturation)
    phases = torch.arange(6, 0, -2, device=noise.device)
    pure_colour = ((6 * hue + phases) % 6 - 3).abs().sub(1).clamp(0, 1)
    return (_scale_to_range(value, VALUE_RANGE) * (1 - saturation * (1 - pure_colour))) ** DISPLAY_GAMMA


def _scale_to_range(fraction: Tensor, limits: tuple[float, float]) -> Tensor:
    return limits[0] + (limits[1] - limits[0]) * fraction
