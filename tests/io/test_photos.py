import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from mvdet.errors import MvdetError
from mvdet.io.photos import exif_camera, find_photos, photo_header, read_photo, to_tensor, write_picture
from mvdet.io.video import VideoWriter, is_video, read_frames, video_info

COLOURS = np.array([[[204, 51, 51], [51, 204, 51], [51, 51, 204]], [[0, 0, 0], [255, 255, 255], [102, 102, 102]]])
CLEAN = Image.fromarray(COLOURS.astype(np.uint8).repeat(16, 0).repeat(16, 1))


def difference(picture, image):
    assert picture.dtype == torch.uint8 and picture.shape == (3, image.height, image.width)
    return (picture.float() - to_tensor(image.convert("RGB"))).abs().mean()


def enable_heic():
    pytest.importorskip("pillow_heif").register_heif_opener()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_reads_upright(tmp_path, suffix, orientation):
    if suffix == "heic":
        enable_heic()
    undo = CLEAN.copy()
    undo.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
    stored, exif = Image.fromarray(np.array(ImageOps.exif_transpose(undo))), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(path := tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert difference(read_photo(path), CLEAN) < 6
    assert photo_header(path)[0] == CLEAN.size


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[("a.png", mode) for mode in ("RGB", "RGBA", "P", "L", "LA", "1")],
        *[("a.TIFF", "CMYK"), ("a.JPG", "CMYK"), ("a.jpeg", "L"), ("a.BMP", "RGB"), ("a.webp", "RGBA"), ("a.gif", "P")],
    ],
)
def test_every_mode_reads_as_rgb(tmp_path, name, mode):
    image = CLEAN.convert(mode)
    image.save(tmp_path / name)
    assert difference(read_photo(tmp_path / name), image) < 4


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.png", np.uint16, 65535), ("a.tif", np.uint16, 65535), ("a.tif", np.uint16, 4095), ("a.tif", np.float32, 1)],
)
def test_deep_greyscale_is_scaled_not_clipped(tmp_path, name, dtype, white):
    grey = CLEAN.convert("L")
    Image.fromarray((np.array(grey) / 255 * white).astype(dtype)).save(tmp_path / name)
    assert difference(read_photo(tmp_path / name), grey) == 0


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_colour(tmp_path, name):
    pytest.importorskip("cv2").imwrite(str(tmp_path / name), np.array(CLEAN)[..., ::-1].astype(np.uint16) * 257)
    assert difference(read_photo(tmp_path / name), CLEAN) == 0


def test_transparent_pixels_lie_on_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert read_photo(tmp_path / "a.png").unique().tolist() == [255]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_damaged_exif_does_not_cost_the_photo(tmp_path, name):
    CLEAN.save(tmp_path / name, exif=b"Exif\0\0not really EXIF")
    assert difference(read_photo(tmp_path / name), CLEAN) < 6 and exif_camera(tmp_path / name) is None


def test_the_content_decides_the_format(tmp_path):
    CLEAN.save(tmp_path / "a.jpg", "PNG")
    assert difference(read_photo(tmp_path / "a.jpg"), CLEAN) == 0


@pytest.mark.parametrize("keep", [0, 0.1, 0.9, None])
def test_a_cut_off_or_missing_photo_is_named(tmp_path, keep):
    if keep is not None:
        CLEAN.save(path := tmp_path / "bad.jpg")
        path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(MvdetError, match=r"bad\.jpg: "):
        read_photo(tmp_path / "bad.jpg")


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    CLEAN.save(path := tmp_path / "a.png")
    data = path.read_bytes()
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])
    with pytest.raises(MvdetError, match="limit of 160 megapixels"):
        read_photo(path)


@pytest.mark.parametrize(
    ("tags", "focal"),
    [
        ({"FocalLengthIn35mmFilm": 36}, 48),
        (
            {"FocalLength": 10.0, "FocalPlaneXResolution": 960.0, "FocalPlaneResolutionUnit": 3, "ExifImageWidth": 480},
            96,
        ),
        ({"FocalLength": 10.0, "FocalLengthIn35mmFilm": 0}, None),
        ({}, None),
    ],
)
def test_exif_camera(tmp_path, tags, focal):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in tags.items()})
    CLEAN.save(tmp_path / "a.jpg", exif=exif)
    camera = exif_camera(tmp_path / "a.jpg")
    assert (camera and (round(camera.fx, 6), camera.cx, camera.cy)) == (focal and (focal, 16, 24))


def test_finding_photos_among_other_files(tmp_path):
    folder = tmp_path / "写真 [1], a=b"
    for name in ("b.JPG", "sub/a[2].png", "notes.txt", "._b.JPG", ".cache/c.jpg", "__MACOSX/b.JPG"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "sub" / "loop").symlink_to(folder)
    assert find_photos(folder) == [folder / "b.JPG", folder / "sub/a[2].png"]
    assert find_photos(folder / "*/*.png") == find_photos(folder / "sub/a[2].png") == [folder / "sub/a[2].png"]
    for source, cause in [
        (folder / "*.txt", "holds no photos"),
        (tmp_path / "none", "no such file"),
        (folder / "x", "no such file"),
    ]:
        with pytest.raises(MvdetError, match=cause):
            find_photos(source)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp"])
def test_written_pictures_read_back(tmp_path, suffix):
    write_picture(path := tmp_path / "new" / f"a.{suffix}", to_tensor(CLEAN) / 255)
    assert difference(read_photo(path), CLEAN) < 4 and list(path.parent.iterdir()) == [path]


def test_a_video_of_odd_size_reads_back(tmp_path):
    pytest.importorskip("av")
    with VideoWriter(path := tmp_path / "clip: é.MP4", 29.97) as writer:
        for level in range(0, 250, 50):
            writer.write(torch.full((3, 31, 47), level, dtype=torch.uint8))
        assert not path.exists()
    frames = torch.stack(list(read_frames(path)))
    assert frames.shape == (5, 3, 32, 48)
    assert frames.float().mean((1, 2, 3)).tolist() == pytest.approx(range(0, 250, 50), abs=3)
    assert is_video(path) and video_info(path).frames == 5 and video_info(path).fps == pytest.approx(29.97)


def test_a_phone_video_reads_upright(tmp_path):
    pytest.importorskip("av")
    with VideoWriter(path := tmp_path / "a.mp4") as writer:
        writer.write(to_tensor(CLEAN.transpose(Image.Transpose.ROTATE_90)))
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", 0, 2**16, 0, -(2**16), 0)  # show it a quarter turn clockwise
    path.write_bytes(data)
    assert difference(next(read_frames(path)), CLEAN) < 6


def test_a_broken_video_is_named_and_a_failed_one_leaves_nothing(tmp_path):
    pytest.importorskip("av")
    with pytest.raises(KeyboardInterrupt), VideoWriter(tmp_path / "a.mp4") as writer:
        writer.write(to_tensor(CLEAN))
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    (tmp_path / "bad.mp4").write_text("not a video")
    with pytest.raises(MvdetError, match=r"bad\.mp4: not readable as a video"):
        list(read_frames(tmp_path / "bad.mp4"))
