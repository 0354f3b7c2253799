"""The files of a set: which of them hold labels, which belong to the split, and where each photo is."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from mvdet.errors import MvdetError
from mvdet.io.files import list_files, read_lines
from mvdet.io.formats.masks import Mask, Size
from mvdet.io.photos import UPRIGHT, is_photo, photo_header
from mvdet.io.records import Annotation, LazyMask, Photo, class_key

log = logging.getLogger(__name__)

_PHOTO_FOLDERS = ("images", "jpegimages", "pngimages", "photos", "img", "imgs")
_NOT_PHOTOS = re.compile(r"segmentation(object|class)\w*|(gt)?masks?(_visib)?|parts|depth|scribbles", re.IGNORECASE)
_SPLIT_SPELLINGS = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}


def written_path(name: str) -> PurePosixPath:
    """A path as a label file spells it, perhaps on Windows."""
    return PurePosixPath(name.strip().replace("\\", "/"))


def stem_key(name: Path | str) -> str:
    """What a photo's name, its label file's name and its line in a split list have in common."""
    path = written_path(str(name))
    return class_key(path.stem if is_photo(path) or path.suffix.lower() in (".xml", ".txt", ".json") else path.name)


def split_key(name: str) -> str:
    return _SPLIT_SPELLINGS.get(name.lower(), name.lower())


@dataclass(frozen=True)
class Source:
    path: Path
    """The file or folder that the user named."""
    split: str | None = None
    images: Path | None = None

    @cached_property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def root(self) -> Path:
        """The top of the set: one up from a folder of labels."""
        labels_only = self.folder.resolve().name.lower() in ("annotations", "labels")
        return self.folder.resolve().parent if labels_only else self.folder

    @cached_property
    def tree(self) -> list[Path]:
        return list_files(self.root)

    @cached_property
    def files(self) -> list[Path]:
        """Those that may hold labels."""
        if self.path.is_file():
            return [self.path]
        return self.tree if self.root == self.folder else list_files(self.folder)

    def find(self, suffix: str, pattern: str, first_only: bool = False) -> list[Path]:
        """The files with this suffix whose first 64 KiB match `pattern`."""
        expression = re.compile(pattern.encode())
        found = (file for file in self.files if file.suffix.lower() == suffix and expression.search(_head(file)))
        return list(islice(found, 1 if first_only else None))

    def find_per_photo(self, suffix: str, pattern: str) -> list[Path]:
        """`find`, and the empty files among those: a failed export must be named, not dropped with its photo."""
        found = self.find(suffix, pattern)
        folders = {file.parent for file in found}
        empty = [f for f in self.files if f.parent in folders and f.suffix.lower() == suffix and not f.stat().st_size]
        return sorted(found + empty)

    @cached_property
    def photo_files(self) -> list[Path]:
        if self.images:
            return [file for file in list_files(self.images) if is_photo(file)]
        pictures = [file for file in self.tree if is_photo(file) and file.name != "contact_sheet.jpg"]
        if found := [f for f in pictures if not any(map(_NOT_PHOTOS.fullmatch, f.relative_to(self.root).parts[:-1]))]:
            return found
        siblings = [folder for folder in self.root.resolve().parent.glob("*") if folder.name.lower() in _PHOTO_FOLDERS]
        return [file for folder in sorted(siblings) for file in list_files(folder) if is_photo(file)]

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        table = defaultdict(list)
        for file in self.photo_files:
            table[stem_key(file.name)].append(file)
        return table

    def locate(self, label_file: Path, *names: str) -> Path | None:
        """The photo that a label file calls by one of `names`, as written or else by its stem."""
        for name in (written_path(name) for name in names if name):
            for base in [self.images] if self.images else [label_file.parent, self.root]:
                if is_photo(name) and os.path.isfile(base / name):
                    return Path(os.path.normpath(base / name))
            if candidates := self._by_stem.get(stem_key(str(name))):
                return _likeliest(candidates, name, label_file)
        return None

    def photo(self, label_file: Path, *names: str) -> Photo:
        """The photo without its labels. One that is not found keeps its name, since scoring needs no pixels."""
        if path := self.locate(label_file, *names):
            return self.photo_at(path)
        written = [written_path(name) for name in names if name]
        name = next((name for name in written if is_photo(name)), written[-1].with_suffix(".jpg"))
        file_name = "/".join(part for part in name.parts if part != ".." and not re.fullmatch(r"/+|\w:", part))
        return Photo((self.images or self.root) / file_name, file_name, 0)

    def photo_at(self, path: Path) -> Photo:
        relative = Path(os.path.relpath(path, self.images or self.root))
        return Photo(path, "/".join(part for part in relative.parts if part != ".."), 0)

    @cached_property
    def _listed(self) -> set[str] | None:
        """The stems that the split's list names, where it has a list."""
        lists = [f for f in self.tree if f.suffix == ".txt" and split_key(f.stem) == split_key(str(self.split))]
        if not lists:
            return None
        lines = read_lines(min(lists, key=lambda file: (file.parent.name != "Main", len(file.parts))))
        return {stem_key(re.sub(r"\s+(-1|0|1)$", "", line)) for line in lines}

    def in_split(self, files: Sequence[Path]) -> list[Path]:
        """The label files or photos that lie in a folder named after the split, or else are named in its list."""
        if self.split is None:
            return list(files)
        wanted, above = split_key(self.split), self.folder.resolve().parent
        folders = {file.parent for file in files}
        named = {f for f in folders if wanted in map(split_key, Path(os.path.relpath(f.resolve(), above)).parts)}
        if named and (named != folders or self._listed is None):
            return [file for file in files if file.parent in named]
        return [file for file in files if stem_key(file.name) in (self._listed or ())]

    def no_such_split(self, known: Sequence[str] = ()) -> MvdetError:
        known = known or sorted({file.stem for file in self.tree if "ImageSets" in file.parts and "_" not in file.stem})
        remedy = f"choose one of {', '.join(known[:12])}" if known else "check its name, or leave split out"
        return MvdetError(f"{self.path}: has no split '{self.split}'; {remedy}")


def _head(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        # Without its zeros, UTF-16 reads as ASCII.
        return stream.read(2**16).replace(b"\0", b"").replace(b"\r", b"\n")
    return b""


def _likeliest(candidates: list[Path], name: PurePosixPath, label_file: Path) -> Path:
    """Of photos with one stem, the one whose folders are most like the written name's, then the label file's."""

    def likeness(file: Path) -> tuple[int, int, bool]:
        folders = set(file.parts[:-1])
        hints = {*label_file.parts, *label_file.stem.split("_")}
        return len(folders.intersection(name.parts)), len(folders & hints), file.suffix == name.suffix

    best, *others = sorted(candidates, key=likeness, reverse=True)
    if others and likeness(others[0]) == likeness(best) and others[0].parent != best.parent:
        raise MvdetError(f"{label_file}: {name} could be {best} or {others[0]}; name the photos' folder with images=")
    return best


def label_size(photo: Photo, width: object, height: object) -> Size:
    """The size of the picture that was labelled: as the label file states it, else the photo's own, else (0, 0)."""
    with suppress(TypeError, ValueError, OverflowError):
        if min(size := (int(float(str(width))), int(float(str(height))))) > 0:
            return size
    with suppress(MvdetError):
        return photo_header(photo.path)[0]
    return 0, 0


def with_labels(photo: Photo, annotations: Sequence[Annotation], size: Size) -> Photo:
    """The photo with labels drawn on a picture of `size`, moved to the upright picture where that size shows the need.

    The size gives away a tool that ignored an EXIF quarter turn, and a photo that was scaled after it was labelled.
    """
    try:
        upright, orientation = photo_header(photo.path) if annotations and min(size) else (size, 1)
    except MvdetError:  # named when the photo is read
        upright = size
    if upright != size:
        turned = orientation > 4 and (size[0] > size[1]) != (upright[0] > upright[1])
        width, height = size[::-1] if turned else size
        if abs(width / height * upright[1] / upright[0] - 1) < 0.02:
            annotations = [_moved(label, size, orientation if turned else 1, upright) for label in annotations]
            if (width, height) != upright:
                log.warning("%s: labelled at %d×%d, so its labels are scaled to %d×%d", photo.path, *size, *upright)
        else:
            log.warning("%s: labelled at %d×%d but is %d×%d; check its labels", photo.path, *size, *upright)
            annotations = [replace(label, mask=None, parts={}) for label in annotations]
    return replace(photo, annotations=tuple(annotations))


def _moved(label: Annotation, size: Size, orientation: int, upright: Size) -> Annotation:
    x, y, width, height = np.divide(label.bbox, size * 2).tolist()
    if orientation > 4:
        x, y, width, height = y, x, height, width
    x, y = 1 - x - width if orientation in (6, 7) else x, 1 - y - height if orientation in (7, 8) else y
    move = partial(partial, _moved_mask, orientation, upright)
    return replace(
        label,
        bbox=(x * upright[0], y * upright[1], width * upright[0], height * upright[1]),
        mask=label.mask and move(label.mask),
        parts={name: move(mask) for name, mask in label.parts.items()},
    )


def _moved_mask(orientation: int, upright: Size, mask: LazyMask) -> Mask:
    image = Image.fromarray(mask())
    if orientation > 1:
        image = image.transpose(UPRIGHT[orientation])
    return np.asarray(image.resize(upright, Image.Resampling.NEAREST)) > 0
