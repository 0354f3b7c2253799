"""The light that leaves a surface: diffuse, highlights with the GGX lobe, and a Fresnel reflection. Pointwise."""

import torch
from torch import Tensor

from mvdet.render.constants import GLASS_GLOSS, HIGHLIGHT, MIRROR_GRAZING, MIRROR_HEAD_ON, SKY
from mvdet.render.shading.materials import MaterialSample, sample_view_images
from mvdet.render.shading.surface import Orientation
from mvdet.render.shading.tables import ShaderTables
from mvdet.render.shading.vectors import Vector, add_scaled, dot, gather_rows, multiply_matrix, scale, subtract

SMOOTHNESS_PER_GLOSS = 0.8


def compute_radiance(
    tables: ShaderTables, view: Tensor, orientation: Orientation, material: MaterialSample, is_glass: Tensor
) -> Vector:
    """Premultiplied linear RGBA. `is_glass` marks the samples of the transparent layer."""
    normal = orientation.normal
    eye = orientation.eye
    gloss = material.gloss.clamp(min=GLASS_GLOSS).where(is_glass, material.gloss)
    opacity = material.opacity.where(is_glass, 1)
    lobe_width = (1 - SMOOTHNESS_PER_GLOSS * gloss).square().square()
    view_cosine = dot(normal, eye)
    ambient = gather_rows(tables.ambient, view)
    axes = gather_rows(tables.axes, view)
    reflectance = gloss.square() * (MIRROR_HEAD_ON + (1 - view_cosine).square().square() * MIRROR_GRAZING)
    reflected_ray = subtract(scale(normal, 2 * view_cosine), eye)
    if tables.environment.numel():
        reflection = _sample_environment(tables.environment, view, multiply_matrix(axes, reflected_ray))
    else:
        reflection = scale(ambient, 1 + SKY * dot(axes[3:6], reflected_ray))

    irradiance = scale(ambient, 1 + SKY * dot(axes[3:6], normal))
    specular = scale(reflection, reflectance)
    for start in range(0, tables.lights.shape[1], 6):
        direction = gather_rows(tables.lights, view, start, start + 3)
        light_colour = gather_rows(tables.lights, view, start + 3, start + 6)
        cosine = dot(direction, normal).clamp(min=0)
        halfway = ((cosine + view_cosine).square() / (2 + 2 * dot(direction, eye)).clamp(min=1e-6)).clamp(max=1)
        highlight = cosine / (1 + halfway * (lobe_width - 1)).square() * (gloss * lobe_width * HIGHLIGHT)
        irradiance = add_scaled(irradiance, light_colour, cosine)
        specular = add_scaled(specular, light_colour, highlight)
    diffuse = [a * b for a, b in zip(material.albedo, irradiance, strict=True)]
    red, green, blue = (value.clamp(0, 1) for value in add_scaled(specular, diffuse, opacity * (1 - reflectance)))
    # A highlight on glass occludes what is behind it.
    alpha = (opacity + (1 - opacity) * reflectance).maximum(red.maximum(green).maximum(blue))
    return [red, green, blue, alpha.where(is_glass, 1)]


def _sample_environment(environment: Tensor, view: Tensor, direction: Vector) -> Vector:
    right, up, forward = direction
    pole_margin = 0.5 / environment.shape[1]
    latitude = (up.clamp(-1 + 1e-6, 1 - 1e-6).acos() / torch.pi).clamp(pole_margin, 1 - pole_margin)
    longitude = right.atan2(forward.where(forward.abs() + right.abs() > 1e-12, 1))  # It has no gradient at a pole.
    return sample_view_images(environment, view, 0.5 + longitude / (2 * torch.pi), latitude)
