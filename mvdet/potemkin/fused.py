"""`paint_layers` for the CPU, without gradients: 16 pixels at a time, and only where a layer has any."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from torch import Tensor

from mvdet.geometry.homography import invert
from mvdet.potemkin.layered import landing_boxes
from mvdet.potemkin.layers import Layers
from mvdet.potemkin.model import Turned
from mvdet.render.fused.lanes import (
    OPTIONS,
    TILE,
    WIDTH,
    Vector,
    fill,
    gather,
    inlined,
    lane_numbers,
    maximum,
    minimum,
    spread,
    store_tile,
    to_int,
    where,
)
from mvdet.utils.jit import compile_cached


def paint_fused(layers: Layers, index: Tensor, maps: Tensor, depths: Tensor, size: tuple[int, int]) -> Turned:
    count, order = len(index), depths.argsort(stable=True).numpy()
    objects, heights, widths = np.array([(len(tile), *tile.shape[2:]) for tile in layers.tiles]).T
    areas = heights * widths
    starts = np.cumsum(objects * areas) - objects * areas + index.numpy()[:, None] * areas
    views = np.arange(count)[:, None]
    facts = [starts[views, order], widths[order], heights[order], order]
    table = np.concatenate([landing_boxes(layers, maps, size).numpy()[views, order], np.stack(facts, -1)], -1)
    inverses = invert(maps).float().flatten(2).numpy()[views, order]
    # numpy asks for huge pages, unlike torch; faulting in small ones would take as long as painting them.
    pictures = np.empty((count, *size, 4), np.uint8)
    labels = np.empty((count, *(length + -length % TILE for length in size)), np.int8)
    outputs = pictures.view(np.int32)[..., 0], labels.view(np.int32)
    inputs = layers.texels, layers.clearances, table.astype(np.int32), inverses

    def work(first: int) -> None:
        marks = np.zeros(labels.shape[2] // TILE, np.int64)
        _paint(*inputs, *outputs, np.arange(first, count, threads), marks)

    threads = max(1, min(torch.get_num_threads(), count // 4))
    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(work, range(1, threads))
        work(0)
        list(others)
    colour, alpha = torch.from_numpy(pictures).permute(0, 3, 1, 2).split(3, 1)
    return Turned(colour, alpha, torch.from_numpy(labels)[:, : size[0], : size[1]])


@intrinsic
def _pack_rows(_: Any, tile: Any) -> Any:
    """A tile of small integers as one word of four bytes for each row."""
    returns = types.UniTuple(types.int32, TILE)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        narrow = builder.trunc(values[0], ir.VectorType(ir.IntType(8), WIDTH))
        words = builder.bitcast(narrow, ir.VectorType(ir.IntType(32), TILE))
        return context.make_tuple(
            builder, returns, [builder.extract_element(words, ir.IntType(32)(n)) for n in range(TILE)]
        )

    return returns(tile), emit


@inlined
def _channel(square: Any, shift: int, across: Vector, down: Vector) -> Vector:
    top_left, top_right = (square[0] >> shift) & 255, (square[1] >> shift) & 255
    low_left, low_right = (square[2] >> shift) & 255, (square[3] >> shift) & 255
    top, low = top_left + (top_right - top_left) * across, low_left + (low_right - low_left) * across
    return top + (low - top) * down


@inlined
def _paint_tile(texels: Any, table: Any, inverses: Any, layers: int, left: int, top: int) -> tuple[Vector, ...]:
    """The RGBA words and the parts of 4 × 4 pixels, from the rows of `table` whose bits are set in `layers`."""
    x, y = (lane_numbers() & 3) + (left + 0.5), (lane_numbers() >> 2) + (top + 0.5)
    red = green = blue = spread(0.5)
    clear, part = spread(1.0), spread(-1)
    while layers:
        layer = np.uint64(trailing_zeros(layers))
        layers &= layers - 1
        fact, m = table[layer], inverses[layer]
        w = 1.0 / (x * m[6] + y * m[7] + m[8])
        # A tile's border is clear, so clamping to it paints nothing.
        u = minimum(maximum((x * m[0] + y * m[1] + m[2]) * w - 0.5, 0.0), fact[5] - 1)
        v = minimum(maximum((x * m[3] + y * m[4] + m[5]) * w - 0.5, 0.0), fact[6] - 1)
        i, j = to_int(u), to_int(v)
        square = gather(texels, j * fact[5] + i + fact[4], 4)
        across, down = u - i, v - j
        weight = clear * _channel(square, 24, across, down) * (1 / 255)
        red += weight * _channel(square, 0, across, down)
        green += weight * _channel(square, 8, across, down)
        blue += weight * _channel(square, 16, across, down)
        part = where((clear > 0.5) & (clear - weight <= 0.5), fact[7], part)
        clear -= weight
    return to_int(red) + to_int(green) * 256 + to_int(blue) * 65536 + to_int(255.5 - clear * 255.0) * 16777216, part


@inlined
def _mark_tiles(fact: Any, m: Any, clearances: Any, top: int, bit: int, marks: Any) -> None:
    """Sets `bit` in the marks of those tiles of a row that a layer may paint."""
    y = np.float32(top + TILE / 2)
    for column in range(fact[0] // TILE, (fact[2] + TILE - 1) // TILE):
        x = np.float32(column * TILE + TILE / 2)
        w = np.float32(1) / (x * m[6] + y * m[7] + m[8])
        u, v = (x * m[0] + y * m[1] + m[2]) * w, (x * m[3] + y * m[4] + m[5]) * w
        reach = max(abs(m[0] - u * m[6]) + abs(m[1] - u * m[7]), abs(m[3] - v * m[6]) + abs(m[4] - v * m[7])) * abs(w)
        i, j = min(max(np.int32(u), 0), fact[5] - 1), min(max(np.int32(v), 0), fact[6] - 1)
        marks[np.uint64(column)] |= bit * (clearances[np.uint64(j * fact[5] + i + fact[4])] <= 1.6 * reach + 1.5)


@partial(compile_cached, nogil=True, **OPTIONS)
def _paint(
    texels: Any, clearances: Any, table: Any, inverses: Any, pictures: Any, labels: Any, views: Any, marks: Any
) -> None:
    """`table` (V, N, 8) holds each layer's box, first texel, width, height and part, the nearest first.

    `labels` holds four parts in a word. `marks` is scratch space: the layers in each tile of one row.
    """
    _, height, width = pictures.shape
    for view in views:
        facts, maps, picture, label = table[view], inverses[view], pictures[view], labels[view]
        for top in range(0, height, TILE):
            rows, start, stop = min(TILE, height - top), width, 0
            for row in range(top, top + rows):
                fill(picture[row], 0)
                fill(label[row], -1)
            for layer in range(len(facts)):
                if facts[layer, 1] < top + TILE and top < facts[layer, 3]:
                    _mark_tiles(facts[layer], maps[layer], clearances, top, 1 << layer, marks)
                    start, stop = min(start, facts[layer, 0]), max(stop, facts[layer, 2])
            for column in range(start // TILE, (stop + TILE - 1) // TILE):
                layers = marks[np.uint64(column)]
                if layers:
                    left, marks[np.uint64(column)] = column * TILE, 0
                    words, parts = _paint_tile(texels, facts, maps, layers, left, top)
                    inside = ((lane_numbers() & 3) < width - left) & ((lane_numbers() >> 2) < rows)
                    store_tile(picture, top * width + left, width, words, inside)
                    packed = _pack_rows(parts)
                    for row in range(TILE):
                        label[np.uint64(top + row), np.uint64(column)] = packed[row]
