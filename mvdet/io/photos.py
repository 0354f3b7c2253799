"""Photos in and pictures out."""

import base64
import glob
import io
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.io.files import atomic_file, is_detection_output, list_files, read_json, reading
from mvdet.io.records import Camera

MAX_PIXELS = 160_000_000
MAX_JPEG_SIDE = 65_500
HEIF_SUFFIXES = {".heic", ".heif"}
PHOTO_SUFFIXES = HEIF_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".jp2"),
}
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What makes the stored pixels upright, by EXIF orientation."""
_DECODERS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
_OPENING = threading.Lock()
"""`catch_warnings` swaps a global, so two threads in it at once could silence warnings for good."""


def is_photo(path: PurePath) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def find_photos(source: Path | str) -> list[Path]:
    """The photos that a file, a folder (searched recursively) or a glob names, sorted. There is at least one."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = list_files(path)
    elif glob.has_magic(str(path.relative_to(root := glob_root(path)))):
        files = sorted(root / name for name in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
        files = _exclude_detection_outputs(files, root)
    else:
        raise MvdetError(f"{source}: no such file or folder; check the path")
    if photos := [file for file in files if is_photo(file)]:
        return photos
    raise MvdetError(f"{source}: holds no photos; give JPEG, PNG, WebP, HEIC, TIFF or BMP files")


def _exclude_detection_outputs(files: list[Path], root: Path) -> list[Path]:
    """Drop the `files` in subdirectories of `root` that hold earlier detection results, as `list_files` does."""
    excluded = {
        directory
        for directory in {file.parent for file in files}
        if any(root in parent.parents and is_detection_output(parent) for parent in (directory, *directory.parents))
    }
    return [file for file in files if file.parent not in excluded]


def glob_root(pattern: Path) -> Path:
    """The deepest folder of a glob that exists as written, so that brackets in its name are plain text."""
    return next(parent for parent in pattern.parents if parent.is_dir())


@contextmanager
def open_image(path: Path | str) -> Iterator[Image.Image]:
    """The image with only its header read, within the pixel limit."""
    too_large = MvdetError(f"{path}: past the limit of {MAX_PIXELS // 10**6} megapixels; scale it down or tile it")
    with reading(path, "a photo"), _open_bytes(Path(path)) as file:
        if file.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1", b"ftyphevc"):
            _enable_heif(path)
        Image.init()
        try:
            with _OPENING, warnings.catch_warnings(action="ignore"):
                image = Image.open(file, formats=[name for name in _DECODERS if name in Image.OPEN])
        except Image.DecompressionBombError:
            raise too_large from None
        except Image.UnidentifiedImageError:
            raise ValueError("empty, damaged or not a picture") from None
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        yield image


def _open_bytes(path: Path) -> BinaryIO:
    if path.suffix.lower() == ".json":  # a LabelMe file that holds its own picture
        return io.BytesIO(base64.b64decode(read_json(path)["imageData"]))
    return path.open("rb")


def _enable_heif(path: Path | str) -> None:
    try:
        import pillow_heif
    except ImportError:
        raise MvdetError(f"{path}: HEIC needs an extra: pip install 'mvdet[heic]'") from None
    pillow_heif.register_heif_opener()


def _exif(image: Image.Image) -> Image.Exif:
    """Empty where it is damaged, which is no reason to refuse the pixels."""
    if image.format != "PNG" or "exif" in image.info:  # Pillow would decode a whole PNG to look behind the pixels
        with suppress(SyntaxError, ValueError, struct.error):
            return image.getexif()
    return Image.Exif()


def _orientation(image: Image.Image) -> int:
    value = _exif(image).get(ExifTags.Base.Orientation)
    return int(value) if value in UPRIGHT and image.format != "TIFF" else 1  # Pillow turns a TIFF by itself


def _upright_size(image: Image.Image) -> tuple[int, int]:
    return (image.height, image.width) if _orientation(image) > 4 else image.size


def photo_header(path: Path | str) -> tuple[tuple[int, int], int]:
    """The upright (width, height) and the EXIF orientation, without decoding the pixels."""
    with open_image(path) as image:
        return _upright_size(image), _orientation(image)


def read_photo(path: Path | str) -> Tensor:
    """The upright photo as (3, H, W) uint8 sRGB. Transparent pixels lie on white."""
    with open_image(path) as image:
        orientation = _orientation(image)
        picture = to_8_bits(image)
        if picture.mode == "RGBA":
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
        return to_tensor(picture.transpose(UPRIGHT[orientation]) if orientation > 1 else picture)


def to_8_bits(image: Image.Image) -> Image.Image:
    """Any of Pillow's modes as sRGB: RGB, or RGBA where it has transparency."""
    image.load()
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(0)
        # Machine-vision cameras store 10 or 12 bits in 16, and float pictures run to 1.
        peak = values.max()
        white = next((top for top in (1, 255, 1023, 4095, 65535) if peak <= top), peak)
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8)).convert("RGB")
    if image.mode in ("RGB", "CMYK") and image.info.get("icc_profile") and not image.has_transparency_data:
        try:
            profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
            if "sRGB" not in ImageCms.getProfileDescription(profile):
                return (
                    ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
        except (OSError, ImageCms.PyCMSError):
            pass  # viewers ignore a broken profile too
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def to_tensor(image: Image.Image) -> Tensor:
    """An RGB or RGBA image as (C, H, W) uint8."""
    return torch.from_numpy(np.stack([np.asarray(band) for band in image.split()]))


def to_image(picture: Tensor) -> Image.Image:
    """A (1, 3 or 4, H, W) or (H, W) picture, uint8, bool or float in 0..1, as a Pillow image."""
    picture = picture.detach().cpu()
    if picture.dtype != torch.uint8:
        picture = (picture.float().clamp(0, 1) * 255).round().byte()
    # Joining the planes in Pillow is several times faster than interleaving them in torch or numpy.
    bands = [Image.fromarray(plane) for plane in picture.reshape(-1, *picture.shape[-2:]).contiguous().numpy()]
    return Image.merge({1: "L", 3: "RGB", 4: "RGBA"}[len(bands)], bands)


def write_picture(path: Path | str, picture: Tensor, quality: int = 92) -> None:
    """Saves what `to_image` takes, atomically, in the format that the suffix names."""
    suffix = Path(path).suffix.lower()
    if suffix in (".jpg", ".jpeg") and max(picture.shape[-2:]) > MAX_JPEG_SIDE:
        height, width = picture.shape[-2:]
        raise MvdetError(f"{path}: {width}×{height} exceeds JPEG's limit of {MAX_JPEG_SIDE:,} pixels a side")
    if suffix in HEIF_SUFFIXES:
        _enable_heif(path)
    options: dict[str, Any] = {} if suffix in (".tif", ".tiff") else {"quality": quality, "compress_level": 1}
    with atomic_file(path) as partial:
        to_image(picture).save(partial, **options)


def exif_camera(path: Path | str) -> Camera | None:
    """The upright photo's camera from its EXIF focal length, or None where that is not recorded."""
    tag = ExifTags.Base
    with open_image(path) as image:
        width, height = _upright_size(image)
        exif = _exif(image).get_ifd(ExifTags.IFD.Exif)
    try:
        if equivalent := exif.get(tag.FocalLengthIn35mmFilm):
            focal = float(equivalent) * math.hypot(width, height) / _FULL_FRAME_DIAGONAL_MM
        else:
            unit_mm = {2: 25.4, 3: 10, 4: 1}[exif.get(tag.FocalPlaneResolutionUnit, 2)]
            shot = max(exif.get(tag.ExifImageWidth, 0), exif.get(tag.ExifImageHeight, 0)) or max(width, height)
            focal = float(exif[tag.FocalLength] * exif[tag.FocalPlaneXResolution]) / unit_mm * max(width, height) / shot
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    return Camera(focal, focal, width / 2, height / 2, size=(width, height)) if 0 < focal < math.inf else None
