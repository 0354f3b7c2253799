"""Run the kernels on tensors, with as many threads as torch has.

The threads are Python's own: numba's pool would share OpenMP's settings with torch, and does not survive a fork.
"""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from mvdet.geometry.matrices import compute_inverse_transpose
from mvdet.render.bank import MeshBank
from mvdet.render.constants import FACE_BITS
from mvdet.render.fused.kernels import copy_canvas, draw_band, shade_band
from mvdet.render.fused.lanes import TILE, WIDTH
from mvdet.render.fused.records import Canvas, Light, Picture, Tables, View, Window
from mvdet.render.inputs import RasterizationInputs, ShadingInputs
from mvdet.render.rasterization.z_buffer import ZBuffer, encode_keys

BAND_SAMPLES = 1 << 21
"""Larger pictures are drawn in bands of rows, which bounds each thread's canvas at 32 MB."""
_MAPS: dict[str, tuple[tuple[int, ...], type]] = {
    "colour": ((3,), np.float32),
    "alpha": ((1,), np.float32),
    "mask": ((), bool),
    "depth": ((), np.float32),
    "xyz": ((3,), np.float32),
    "normals": ((3,), np.float32),
    "parts": ((), np.int64),
    "instances": ((), np.int16),
}

type BandConsumer = Callable[[int, Tables, View, Canvas, Window], None]


def render_fused(
    bank: MeshBank, inputs: RasterizationInputs, shading: ShadingInputs, map_names: Collection[str]
) -> dict[str, Tensor]:
    """The whole renderer, for float32 on the CPU, without gradients: `colour`, `alpha`, `mask` and `map_names`."""
    names = {"colour", "alpha", "mask", *map_names}
    maps: dict[str, np.ndarray] = {
        # Not torch.empty: numpy asks the system for huge pages.
        name: np.empty((len(inputs.camera), *channels, *(inputs.size if name in names else (0, 0))), dtype)
        for name, (channels, dtype) in _MAPS.items()
    }
    lights = [_array(getattr(shading, name)) for name in Light._fields]

    def shade(view_index: int, tables: Tables, view: View, canvas: Canvas, window: Window) -> None:
        light = Light._make(values[view_index] for values in lights)
        shade_band(tables, view, light, canvas, window, Picture._make(values[view_index] for values in maps.values()))

    silhouettes = _draw_bands(bank, inputs, "silhouettes" in names, shade)
    return {name: torch.from_numpy(x) for name, x in (maps | {"silhouettes": silhouettes}).items() if name in names}


def rasterize_with_numba(bank: MeshBank, inputs: RasterizationInputs, with_silhouettes: bool) -> ZBuffer:
    """As `rasterize_with_tensors`, for the CPU."""
    shape = (len(inputs.camera), inputs.layer_count, len(inputs.sample_offsets), *inputs.size)
    ids = np.full(shape, -1, np.int32)
    inverse_depth = np.zeros(shape, np.float32)

    def copy(view_index: int, _tables: Tables, _view: View, canvas: Canvas, window: Window) -> None:
        copy_canvas(canvas, window, ids[view_index], inverse_depth[view_index])

    silhouettes = _draw_bands(bank, inputs, with_silhouettes, copy)
    keys = encode_keys(torch.from_numpy(inverse_depth), torch.from_numpy(ids)).where(torch.from_numpy(ids >= 0), 0)
    return ZBuffer(keys=keys.transpose(0, 1), silhouettes=torch.from_numpy(silhouettes))


def _array(tensor: Tensor) -> np.ndarray:
    values = tensor.detach().numpy()
    return np.ascontiguousarray(values, np.float32 if tensor.is_floating_point() else None)


def _aligned(rows: int, dtype: type) -> np.ndarray:
    """Uninitialised (rows, 16), each row in one cache line."""
    values: np.ndarray = np.empty((rows + 1) * WIDTH, dtype)
    return values[-values.ctypes.data % 64 // 4 :][: rows * WIDTH].reshape(rows, WIDTH)


def _build_views(bank: MeshBank, inputs: RasterizationInputs) -> View:
    """The `View` of every view, along a first dimension that `offsets` lacks."""
    projection = inputs.projection.detach()
    normal_rotation, inverse = compute_inverse_transpose(torch.stack([inputs.rotation.detach(), projection[..., :3]]))[
        0
    ]
    rays = _array(inverse.mT)
    origins = -(rays * _array(projection)[..., None, :, 3]).sum(-1)
    spans = _array(inputs.face_spans)
    return View(
        spans=spans,
        bounds=_array(bank.bounds)[inputs.mesh_indices.numpy()],
        textures=_array(inputs.textures),
        rotation=_array(inputs.rotation),
        normal_rotation=_array(normal_rotation),
        projection=_array(projection),
        rays=np.concatenate([rays, origins[..., None, :]], -2),
        near=_array(inputs.near),
        materials=_array(inputs.materials),
        id_offset=(np.arange(spans.shape[1]) << FACE_BITS) - spans[..., 0],
        offsets=_array(inputs.sample_offsets),
    )


def _draw_bands(
    bank: MeshBank, inputs: RasterizationInputs, with_silhouettes: bool, consume: BandConsumer
) -> np.ndarray:
    """Draw each band of each view on a canvas, and pass that to `consume`. Returns `ZBuffer.silhouettes`."""
    tables = Tables._make(_array(getattr(bank, name)) for name in Tables._fields)
    tables = tables._replace(texels=tables.texels.view(np.int32))
    with np.errstate(all="ignore"):  # A pose that is not finite draws nothing.
        *per_view, offsets = _build_views(bank, inputs)
    silhouettes = np.zeros((*inputs.mesh_indices.shape, *(inputs.size if with_silhouettes else (0, 0))), bool)
    row_count, column_count = (-(-length // TILE) for length in inputs.size)
    band_row_count = min(max(BAND_SAMPLES // (column_count * len(offsets) * WIDTH), 1), row_count)
    tile_count = band_row_count * column_count
    layer_size = tile_count * len(offsets)
    bands = [(view_index, top) for view_index in range(len(silhouettes)) for top in range(0, row_count, band_row_count)]
    threads = max(min(torch.get_num_threads(), len(bands)), 1)
    jobs: SimpleQueue[tuple[int, int] | None] = SimpleQueue()
    for job in [*bands, *[None] * threads]:
        jobs.put(job)

    def work() -> None:
        canvas = Canvas(
            nearness=_aligned(2 * layer_size, np.float32),
            faces=_aligned(2 * layer_size, np.int32),
            setup=_aligned(32, np.float32),
            scratch=_aligned(1, np.int32),
            layer_counts=np.empty(tile_count, np.int32),
            coverage=np.empty(tile_count, np.uint16),
        )
        while job := jobs.get():
            view_index, top = job
            view = View._make([*(values[view_index] for values in per_view), offsets])
            window = Window(top=top, columns=column_count, rows=min(band_row_count, row_count - top), glass=layer_size)
            draw_band(tables, view, canvas, window, silhouettes[view_index])
            consume(view_index, tables, view, canvas, window)

    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()
    return silhouettes
