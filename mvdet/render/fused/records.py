"""The kernels' arguments: the renderer's dataclasses as tuples of contiguous arrays, which numba can read."""

from typing import NamedTuple

from numpy import ndarray


class Tables(NamedTuple):
    """The parts of a `MeshBank` that all views share."""

    vertices: ndarray
    tints: ndarray
    faces: ndarray
    parts: ndarray
    levels: ndarray
    texels: ndarray
    """(T, 1) int32, each four bytes"""


class View(NamedTuple):
    """One view's K instances, from `RasterizationInputs`; or, without that dimension, one instance."""

    spans: ndarray
    bounds: ndarray
    textures: ndarray
    rotation: ndarray
    normal_rotation: ndarray
    projection: ndarray
    rays: ndarray
    """(4, 3): the matrix from a pixel to its ray in object coordinates, then the camera's position there"""
    near: ndarray
    materials: ndarray
    id_offset: ndarray
    """What turns a row of the bank's faces into a primitive id."""
    offsets: ndarray
    """The sample offsets, which all instances share."""


class Light(NamedTuple):
    """One view's `ShadingInputs`."""

    lights: ndarray
    ambient: ndarray
    axes: ndarray
    environment: ndarray
    pattern: ndarray


class Picture(NamedTuple):
    """One view of a `Rendering`."""

    colour: ndarray
    alpha: ndarray
    mask: ndarray
    depth: ndarray
    xyz: ndarray
    normals: ndarray
    parts: ndarray
    instances: ndarray


class Canvas(NamedTuple):
    """A thread's working memory. Rows of `nearness` and `faces` run over layers, tiles and then samples."""

    nearness: ndarray
    """(rows, 16) 1 / z; 0 where nothing is drawn"""
    faces: ndarray
    """(rows, 16) primitive ids; -1 where nothing is drawn"""
    setup: ndarray
    """(32, 16) what is known about the 16 faces being drawn"""
    scratch: ndarray
    """(1, 16) int32, through which a single lane is read"""
    layer_counts: ndarray
    """(tiles,) how many layers of each tile are cleared and in use"""
    coverage: ndarray
    """(tiles,) uint16: a bit for each pixel that the instance being drawn covers"""


class Window(NamedTuple):
    """The rows of tiles that the canvas stands for."""

    top: int
    columns: int
    rows: int
    glass: int
    """The canvas row where the layer of glass starts, after the opaque one."""
