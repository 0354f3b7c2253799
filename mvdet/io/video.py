"""Videos, frame by frame, through PyAV."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.io.files import atomic_file, reading
from mvdet.io.photos import MAX_PIXELS, to_image

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv", ".3gp", ".flv"}


@dataclass(frozen=True)
class VideoInfo:
    fps: float
    frames: int | None
    """None where the file does not say."""


def is_video(path: Path | str) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES and not Path(path).is_dir()


def video_info(path: Path | str) -> VideoInfo:
    with _open_stream(path) as stream:
        return VideoInfo(float(stream.average_rate or stream.guessed_rate or 25), stream.frames or None)


def read_frames(path: Path | str) -> Iterator[Tensor]:
    """Each frame as (3, H, W) uint8, upright."""
    with _open_stream(path) as stream:
        for frame in stream.container.decode(stream):
            pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            yield torch.from_numpy(pixels.transpose(2, 0, 1).copy())


@contextmanager
def _open_stream(path: Path | str) -> Iterator[Any]:
    av = _import_av(path)
    # An open file and the whitelist keep FFmpeg from taking the name, or a playlist inside, for an address.
    with (
        reading(path, "a video"),
        Path(path).expanduser().open("rb") as file,
        av.open(file, "r", options={"protocol_whitelist": "file"}) as container,
    ):
        if not container.streams.video:
            raise ValueError("it has no video track")
        stream = container.streams.video[0]
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise MvdetError(f"{path}: frames are past the limit of {MAX_PIXELS // 10**6} megapixels; scale it down")
        yield stream


def _import_av(path: Path | str) -> Any:
    try:
        import av
    except ImportError:
        raise MvdetError(f"{path}: video needs an extra: pip install 'mvdet[video]'") from None
    return av


class VideoWriter:
    """Writes H.264 (name the file `.mp4`). The file appears when the `with` block succeeds."""

    def __init__(self, path: Path | str, fps: float = 25) -> None:
        self._av = _import_av(path)
        self._path, self._rate = path, Fraction(fps).limit_denominator(1001)
        self._stream: Any = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            partial = stack.enter_context(atomic_file(self._path))
            self._container = stack.enter_context(self._av.open(str(partial.resolve()), "w"))
            stack.callback(self._flush)
            self._stack = stack.pop_all()
        return self

    def write(self, picture: Tensor) -> None:
        """Appends a (3, H, W) frame. An odd side gains one pixel, as players need even ones."""
        pixels = np.asarray(to_image(picture))
        pixels = np.pad(pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], mode="edge")
        if self._stream is None:
            self._stream = self._container.add_stream("h264", self._rate, options={"preset": "veryfast", "crf": "20"})
            self._stream.codec_context.height, self._stream.codec_context.width = pixels.shape[:2]
        self._container.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(pixels, format="rgb24")))

    def _flush(self) -> None:
        if self._stream is not None:
            self._container.mux(self._stream.encode())

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
