"""Virtual views beside OpenCV and kornia, and the generic phase's time: python -m benchmarks.potemkin_speed

Both sides are handed each part's pixels and homographies, except in the row "from views", where ours works the
homographies out as well. Only ours makes part labels.
"""

from collections.abc import Iterator
from copy import deepcopy
from functools import cache

import numpy as np
import torch
from kornia.geometry.transform import warp_perspective
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.timing import Row, compare, limit_row, print_table, require, seconds, time_rate
from mvdet.geometry.homography import translation
from mvdet.potemkin.bins import turn_between
from mvdet.potemkin.examples import Objects, mesh_examples, render_objects
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.fused import paint_fused
from mvdet.potemkin.layered import landing_boxes, paint_layers, tile_maps
from mvdet.potemkin.layers import Layers
from mvdet.potemkin.model import PotemkinModel, Turned
from mvdet.potemkin.primitives import generic_transforms
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.render.shapes.builtin import make_shape

SIDE = 256
BINS = torch.tensor([(45.0 * step, 20.0, 0.0) for step in range(8)])
MAX_ERROR = 0.01
"""The tolerance between two sides' results: absolute for kornia's images, else relative."""
EAGER_TARGET_RATIO = 5
COMPILED_TARGET_RATIO = 2


@cache
def _fit_model(shape: str) -> tuple[PotemkinModel, Objects]:
    """A model of the built-in `shape`, and one image of it, on the CPU."""
    mesh = make_shape(shape, 0)
    model = fit_potemkin(mesh_examples([mesh], BINS), PotemkinSettings(steps=0, blend=shape == "car"), shape)
    return model, render_objects(mesh, BINS[1:2], SIDE)


class Case:
    """One object warped to `count` views: the "chair" as six layers, or the "car" as a blended solid."""

    def __init__(self, count: int, device: str, shape: str = "chair") -> None:
        model, objects = _fit_model(shape)
        self.model = deepcopy(model).to(device)
        self.sources = self.model.prepare(objects.to(device))
        self.views = BINS[1].repeat(count, 1).to(device)
        self.views[:, 0] = torch.linspace(15, 75, count)
        self.index = torch.zeros(count, dtype=torch.long, device=device)
        with torch.no_grad():
            self.motion = self.model.motion(self.sources, self.views, self.index)
            if self.model.kind == "layered":
                self.maps = tile_maps(self.sources, self.motion)


def _centred(maps: Tensor, corners: Tensor) -> Tensor:
    """The maps between pixel centres, into pictures whose corners lie at `corners`."""
    return translation(-0.5 - corners) @ maps @ translation(maps.new_full((2,), 0.5))


def drawing_row(count: int, from_views: bool = False) -> Row:
    import cv2

    case = Case(count, "cpu")
    layers = case.sources.facades
    tiles = [(255 * tile[0] + 0.5).byte().permute(1, 2, 0).contiguous().numpy() for tile in layers.tiles]
    corners = landing_boxes(layers, case.maps, (SIDE, SIDE))
    maps, boxes = _centred(case.maps, corners[..., :2].float()).double().numpy(), corners.tolist()
    orders = case.motion.depths.argsort(descending=True).tolist()

    def opencv() -> np.ndarray:
        pictures = np.zeros((count, SIDE, SIDE, 4), np.uint8)
        for view, order in enumerate(orders):
            for part in order:
                left, top, right, bottom = boxes[view][part]
                warped = cv2.warpPerspective(tiles[part], maps[view, part], (right - left, bottom - top))
                cv2.copyTo(warped, cv2.extractChannel(warped, 3), pictures[view, top:bottom, left:right])
        return pictures

    def ours() -> Tensor:
        if from_views:
            return case.model.draw(case.sources, case.views, case.index).alpha
        return paint_fused(layers, case.index, case.maps, case.motion.depths, (SIDE, SIDE)).alpha

    require(((ours()[:, 0].numpy() > 127) != (opencv()[..., 3] > 127)).mean() < 0.01, "the silhouettes differ")
    name = f"Potemkin views, 6 parts, {SIDE}², {count} at once" + ", from views" * from_views
    return compare(name, ours, {"OpenCV": opencv}, 2)


def _compare_with_kornia(view_count: int, device: str, has_backward: bool, is_compiled: bool) -> Row:
    """Time the layered warp and kornia's, after checking that they agree.

    Args:
        view_count, device: The size of the batch, and where it runs.
        has_backward: Whether both sides also compute the gradients to the homographies and the tiles.
        is_compiled: Whether kornia runs under `torch.compile`.
    """
    case = Case(view_count, device)
    maps = case.maps.requires_grad_(has_backward)
    tiles = tuple(tile.detach().requires_grad_(has_backward) for tile in case.sources.facades.tiles)
    layers = Layers(tiles=tiles, origins=case.sources.facades.origins)
    padded_tiles = torch.cat([pad(tile.detach(), (0, SIDE - tile.shape[3], 0, SIDE - tile.shape[2])) for tile in tiles])
    padded_tiles.requires_grad_(has_backward)
    order = case.motion.depths.argsort(stable=True).flip(1)

    composite_with_kornia = _composite_with_kornia
    if is_compiled:
        # Inductor takes a minute on a CPU, where this row only tests the benchmark.
        backend = "eager" if device == "cpu" else "inductor"
        composite_with_kornia = torch.compile(_composite_with_kornia, dynamic=False, backend=backend)

    def run_ours() -> tuple[Tensor, ...]:
        images = paint_layers(layers, case.index, maps, case.motion.depths, (SIDE, SIDE)).colour
        return _append_gradients(images, (maps, *tiles))

    def run_kornia() -> tuple[Tensor, ...]:
        return _append_gradients(composite_with_kornia(padded_tiles, order, maps), (maps, padded_tiles))

    # These calls also compile both sides.
    images, *gradients = run_ours()
    expected_images, *expected_gradients = run_kornia()
    require((images - expected_images).abs().max() < MAX_ERROR, "the images differ")
    if has_backward:
        _require_close(gradients[0], expected_gradients[0], "the gradients to the homographies differ")
        for gradient, expected in zip(gradients[1:], expected_gradients[1], strict=True):
            # The tensor code samples nothing outside a tile, so the gradient to its transparent border is partial.
            height, width = gradient.shape[2:]
            interior = expected[:, 1 : height - 1, 1 : width - 1]
            _require_close(gradient[0, :, 1:-1, 1:-1], interior, "the gradients to the tiles differ")
    name = f"Potemkin views, {'forward and backward' if has_backward else 'forward'}, {view_count} at once"
    peers = {"compiled kornia" if is_compiled else "kornia": run_kornia}
    return compare(name, run_ours, peers, COMPILED_TARGET_RATIO if is_compiled else EAGER_TARGET_RATIO, device)


def _composite_with_kornia(tiles: Tensor, order: Tensor, maps: Tensor) -> Tensor:
    """The images of `tiles` (N, 4, SIDE, SIDE) under `maps` (V, N, 3, 3), in back-to-front `order` (V, N)."""
    ordered_maps = _centred(maps, maps.new_zeros(2)).take_along_dim(order[..., None, None], 1)
    images = tiles.new_zeros(len(order), 3, SIDE, SIDE)
    for rank in range(len(tiles)):
        colour, alpha = warp_perspective(tiles[order[:, rank]], ordered_maps[:, rank], (SIDE, SIDE)).split(3, 1)
        images = torch.lerp(images, colour, alpha)
    return images


def _append_gradients(images: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """`images`, and the gradients of their sum of squares to `inputs` if they require any."""
    gradients = torch.autograd.grad(images.square().sum(), inputs) if images.requires_grad else ()
    return images.detach(), *gradients


def _require_close(actual: Tensor, expected: Tensor, message: str) -> None:
    require((actual - expected).norm() <= MAX_ERROR * expected.norm(), message)


def gradient_row(count: int, device: str) -> Row:
    return _compare_with_kornia(count, device, has_backward=True, is_compiled=False)


def time_forward_against_compiled_kornia(view_count: int, device: str) -> Row:
    return _compare_with_kornia(view_count, device, has_backward=False, is_compiled=True)


def time_backward_against_compiled_kornia(view_count: int, device: str) -> Row:
    """The forward pass, and the backward pass to the homographies and the tiles."""
    return _compare_with_kornia(view_count, device, has_backward=True, is_compiled=True)


def time_draw(view_count: int, device: str, shape: str = "chair") -> Row:
    """The rate of `model.draw`, from viewpoints to uint8 images and labels. `shape` is as in `Case`."""
    case = Case(view_count, device, shape)

    def draw() -> Turned:
        return case.model.draw(case.sources, case.views, case.index)

    reference = Case(2, "cpu", shape)
    expected = reference.model.draw(reference.sources, reference.views, reference.index).over(0.0)
    error = (draw().over(0.0)[[0, -1]].cpu() - expected).abs().mean()
    require(error < MAX_ERROR * expected.mean(), "the first and last views differ from the CPU's")
    return time_rate(f"Potemkin draw, {case.model.kind}, {SIDE}², {view_count} at once", draw, view_count, device)


def time_blended_draw(view_count: int, device: str) -> Row:
    return time_draw(view_count, device, "car")


def generic_row(device: str) -> Row:
    """All 56 ordered pairs of 8 bins, uncached; the ratio is the 60 s allowed over the time taken."""
    bins = BINS.to(device)
    taken = seconds(lambda: generic_transforms(bins, turn_between(bins[:, None], bins) < 181), device)
    row = limit_row("Potemkin generic phase, 8 bins", "60 s", 60 / taken, device=device)
    return row | {"seconds": taken, "peer_seconds": 60.0}


def rows(device: str = "cpu") -> Iterator[Row]:
    if device == "cpu":
        yield from map(drawing_row, (64, 512))
        yield drawing_row(512, from_views=True)
    yield from (gradient_row(count, device) for count in (4, 16))
    yield generic_row(device)


if __name__ == "__main__":
    print_table(rows())
