"""Detection as a job whose pieces are photos, or a video's frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.evaluation.drawing import draw_detections
from mvdet.io.detections import from_row, to_row, write_bop_results, write_detections
from mvdet.io.photos import MAX_JPEG_SIDE, exif_camera, read_photo, write_picture
from mvdet.io.records import Camera, Detection, Photo, PhotoSet
from mvdet.io.skipping import skip
from mvdet.io.video import VideoWriter, read_frames, video_info
from mvdet.pipelines.finder import Finder, Query
from mvdet.pipelines.jobs import Job, Summary, chunked, follow, give_up, in_threads
from mvdet.pipelines.ledger import Entry, Ledger
from mvdet.pipelines.shards import Shard

DETECTIONS = "detections.json"
IO_THREADS = 2
"""That decode ahead of the model, and as many that draw and write behind it."""
_LONGEST_NAME = 255


@dataclass(frozen=True)
class Search:
    """A model, and what the user asks of it."""

    finder: Finder
    camera: Camera | None
    threshold: float | None
    given_boxes: bool


@dataclass(frozen=True)
class _Piece:
    """A photo or a frame on its way from the disk, through the model, to the ledger."""

    number: int
    photo: Photo
    picture: Tensor | None = None
    query: Query | None = None
    frame: int | None = None
    found: tuple[Detection, ...] = ()
    fault: str | None = None


class _DetectionJob(Job):
    def __init__(self, photos: PhotoSet, search: Search, draw: bool, key: str) -> None:
        self.photos, self.search, self.draw, self.key, self.pieces = photos, search, draw, key, len(photos.photos)
        self.category_ids = _category_ids(search.finder, photos)

    def summarise(self, entries: Iterator[Entry]) -> Summary:
        photos, detections, skipped = 0, 0, []
        for entry in entries:
            photos, detections = photos + 1, detections + len(entry["rows"])
            skipped += entry["skipped"]
        return {"classes": self.search.finder.classes, "photos": photos, "detections": detections, "skipped": skipped}

    def finish(self, done: Ledger, summary: Summary) -> None:
        if len(summary["skipped"]) == self.pieces:
            raise give_up(done, summary["skipped"][0])
        write_detections(done.staging / DETECTIONS, (one for found in self._found(done) for one in found))
        if self.photos.format == "bop":
            rows = (one for found in self._found(done) for one in found)
            write_bop_results(done.staging / "bop_results.csv", rows, self.photos.photos)

    def _prepared(self, piece: _Piece, picture: Tensor, exif: Camera | None = None) -> _Piece:
        search, photo = self.search, piece.photo
        cameras = {"given": search.camera, "set": photo.camera, "exif": exif}
        origin = next((name for name, camera in cameras.items() if camera), "training")
        query = search.finder.prepare(picture, cameras.get(origin), photo.annotations if search.given_boxes else None)
        return replace(piece, picture=picture, query=replace(query, name=photo.file_name, camera=origin))

    def _searched(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        finder = self.search.finder
        for batch in chunked(pieces, finder.batch_size):
            results = iter(finder.search([piece.query for piece in batch if piece.query], self.search.threshold))
            for piece in batch:
                found, ids, number = next(results) if piece.query else [], self.category_ids, piece.photo.id
                named = (replace(d, category_id=ids[d.category], image_id=number, frame=piece.frame) for d in found)
                yield replace(piece, query=None, found=tuple(named))

    @staticmethod
    def _record(piece: _Piece, done: Ledger) -> None:
        skipped = [skip(piece.fault)] if piece.fault else []
        done.add(piece.number, {"rows": list(map(to_row, piece.found)), "skipped": skipped})

    def _found(self, done: Ledger) -> Iterator[list[Detection]]:
        return (list(map(from_row, entry["rows"])) for entry in done.entries(range(self.pieces)))


class PhotoJob(_DetectionJob):
    def work(self, shard: Shard, done: Ledger) -> None:
        def write(piece: _Piece) -> None:
            if self.draw and piece.picture is not None:
                suffixes = (".jpg", ".jpeg") if max(piece.picture.shape) <= MAX_JPEG_SIDE else (".png",)
                name = _picture_name(piece.photo.file_name, piece.number, suffixes)
                write_picture(done.staging / "pictures" / name, draw_detections(piece.picture, piece.found))
            self._record(piece, done)

        mine = shard.share(self.pieces)
        decoded = in_threads(self._read, (number for number in mine if number not in done), IO_THREADS)
        follow(in_threads(write, self._searched(decoded), IO_THREADS), "Detecting", "photo", mine, done)

    def _read(self, number: int) -> _Piece:
        photo = self.photos.photos[number]
        try:
            picture, exif = read_photo(photo.path), exif_camera(photo.path)
        except MvdetError as error:
            return _Piece(number, photo, fault=str(error))
        try:
            return self._prepared(_Piece(number, photo), picture, exif)
        except MvdetError as error:
            return _Piece(number, photo, fault=f"{photo.path}: {error}")


class VideoJob(_DetectionJob):
    """Every shard decodes every frame, and so learns how many there are."""

    def work(self, shard: Shard, done: Ledger) -> None:
        stated = video_info(self.photos.photos[0].path).frames or 0
        mine = (p for p in self._frames() if p.number % shard.count == shard.index and p.number not in done)
        prepared = (piece if piece.picture is None else self._prepared(piece, piece.picture) for piece in mine)
        steps = (self._record(piece, done) for piece in self._searched(prepared))
        follow(steps, "Detecting", "frame", shard.share(stated), done)

    def _frames(self) -> Iterator[_Piece]:
        """Where the video breaks off, a last piece says so."""
        video, self.pieces = self.photos.photos[0], 0
        try:
            for picture in read_frames(video.path):
                self.pieces += 1
                yield _Piece(self.pieces - 1, replace(video, id=self.pieces), picture, frame=self.pieces - 1)
        except MvdetError as error:
            self.pieces += 1
            yield _Piece(self.pieces - 1, video, fault=f"{error} (from frame {self.pieces - 1} on)")
        if not self.pieces:
            raise MvdetError(f"{video.path}: holds no frames; export it again")

    def finish(self, done: Ledger, summary: Summary) -> None:
        super().finish(done, summary)
        if self.draw:  # in a second pass, because a half-written video could not be resumed
            path = self.photos.photos[0].path
            whole = zip(
                range(self.pieces - len(summary["skipped"])), read_frames(path), self._found(done), strict=False
            )
            with VideoWriter(done.staging / "pictures" / f"{path.stem}.mp4", video_info(path).fps) as writer:
                for picture in in_threads(lambda frame: draw_detections(*frame[1:]), whole, IO_THREADS):
                    writer.write(picture)


def _category_ids(finder: Finder, photos: PhotoSet) -> dict[str, int]:
    """A COCO or BOP set's ids for the classes that it has, and unused ones for the others."""
    own = photos.categories if photos.format in ("coco", "bop") else {}
    ids = {finder.classes[label]: number for name, number in own.items() if (label := finder.label(name)) is not None}
    others = [name for name in finder.classes if name not in ids]
    return ids | {name: number for number, name in enumerate(others, max(own.values(), default=0) + 1)}


def _picture_name(file_name: str, number: int, suffixes: tuple[str, ...]) -> PurePosixPath:
    """Appends `suffixes[0]` unless the name has one of `suffixes`, so that a.png and a.jpg do not collide."""
    *folders, name = (part for part in file_name.split("/") if part != "..")
    name += "" if name.lower().endswith(suffixes) else suffixes[0]
    too_long = len(name.encode(errors="replace")) > _LONGEST_NAME
    return PurePosixPath(*folders, f"{name[:40]}-{number}{suffixes[0]}" if too_long else name)
