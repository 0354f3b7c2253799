"""Output folders that appear whole, and never cost the user a file."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mvdet.errors import MvdetError
from mvdet.io.files import MANIFEST, PARTIAL, cannot_write, list_files
from mvdet.io.manifest import Manifest, scan_directory, write_manifest

log = logging.getLogger(__name__)

_RESULTS = (MANIFEST, "detections.json", "model.json", "annotations.json", "metrics.json")


@contextmanager
def output_folder(
    out: Path | str, overwrite: bool = False, resume_key: str | None = None, inputs: Iterable[Path | str] = ()
) -> Iterator[Path]:
    """Yields a staging folder, whose files are published as `out` if the block succeeds.

    With a `resume_key` (a digest of the inputs and settings) a failed or killed run's staging folder is kept, and the
    next run with the same key finds it as it was left. `inputs` are the files and directories that the run reads:
    an `out` whose replacement would remove one of them is refused. They are iterated only if `out` has a manifest.
    """
    target = Path(out).expanduser().resolve()
    work = work_folder(target)
    staging, key_file = work / "new", work / "key"
    lock = FileLock(work / "lock", timeout=0)
    with writing(out):
        if (work / "old").is_dir() and not target.exists():
            (work / "old").rename(target)  # a run was killed between the two renames of its swap
        _check_usable(out, target, overwrite, inputs)
        work.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    keep = resume_key is not None
    try:
        with writing(out):
            shutil.rmtree(work / "old", ignore_errors=True)
            if not (key_file.is_file() and key_file.read_text(encoding="utf-8") == resume_key):
                key_file.unlink(missing_ok=True)
                shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(exist_ok=True)
            if resume_key is not None:
                key_file.write_text(resume_key, encoding="utf-8")
        yield staging
        keep = True  # finished work outlives a failure to publish it
        with writing(out):
            _publish(staging, target, overwrite)
        keep = False
    finally:
        lock.release()
        if not keep or not any(staging.glob("*")):
            shutil.rmtree(work, ignore_errors=True)


@contextmanager
def writing(out: Path | str) -> Iterator[None]:
    """Turns a failure to write under `out` into one line."""
    try:
        yield
    except Timeout:
        raise MvdetError(f"{out}: another run is writing here; wait for it or choose another out") from None
    except OSError as error:
        raise cannot_write(out, error) from error


def work_folder(target: Path) -> Path:
    """A hidden folder on the target's file system: beside it, or in it where it cannot be renamed."""
    pinned = os.path.isdir(target) and (
        os.path.ismount(target) or not os.access(target.parent, os.W_OK) or Path.cwd().is_relative_to(target)
    )
    return target / PARTIAL if pinned else target.with_name(f".{target.name}{PARTIAL}")


def _check_usable(out: Path | str, target: Path, overwrite: bool, inputs: Iterable[Path | str]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise MvdetError(f"{out}: is a file; out must name a folder")
    if not os.access(target, os.W_OK):
        raise MvdetError(f"{out}: cannot be written (permission denied); choose another out")
    if (source := _find_replaced_input(target, inputs)) is not None:
        raise MvdetError(f"{out}: replacing it would remove the input {source}; choose another out")
    if not overwrite and any((target / name).exists() for name in _RESULTS):
        raise MvdetError(f"{out}: already holds results; choose another out, or replace them with overwrite=true")


def _find_replaced_input(target: Path, inputs: Iterable[Path | str]) -> Path | None:
    """Return an input file that publishing into `target` would delete, if there is one."""
    manifest = Manifest(target)
    if not manifest.entries:
        return None
    # Inodes identify a file through symbolic links, bind mounts and case-insensitive names.
    names_by_inode = {}
    for name in manifest.entries.keys() & scan_directory(target):
        status = os.lstat(os.path.join(target, name))
        names_by_inode[status.st_dev, status.st_ino] = name
    for path in _expand_directories(dict.fromkeys(inputs), target):
        try:
            status = path.stat()
        except (OSError, ValueError):  # Its reader reports a missing input.
            continue
        output_name = names_by_inode.get((status.st_dev, status.st_ino))
        if output_name is None:
            continue
        is_external_hard_link = status.st_nlink > 1 and not path.resolve().is_relative_to(target)
        if not is_external_hard_link and manifest.select_unmodified([output_name]):
            return path
    return None


def _expand_directories(inputs: Iterable[Path | str], target: Path) -> Iterator[Path]:
    """Yield `inputs`, with each directory replaced by its files.

    An ancestor of `target` is skipped, because a run need not read all of it: its caller lists the files that it does.
    """
    for source in inputs:
        path = Path(source).expanduser()
        if not os.path.isdir(path):
            yield path
        elif path.resolve() not in target.parents:
            yield from list_files(path)


def _list_parent_directories(names: Iterable[str]) -> set[Path]:
    """Return every ancestor of the relative file `names`, except `.`."""
    directories = {Path(directory) for directory in set(map(os.path.dirname, names))}
    return {parent for directory in directories for parent in (directory, *directory.parents)} - {Path()}


def _publish(staging: Path, target: Path, overwrite: bool) -> None:
    new = []
    for name in list(scan_directory(staging)):
        if name.endswith("/"):
            continue
        base_name = os.path.basename(name)
        if name == MANIFEST or (base_name.startswith(".") and PARTIAL in base_name):  # left by a killed run
            (staging / name).unlink()
        else:
            new.append(name)
    write_manifest(staging, new)
    if not target.exists():
        staging.rename(target)
        return
    existing = set(scan_directory(target))
    old = set(Manifest(target).select_unmodified(existing))
    old_directories = {f"{directory.as_posix()}/" for directory in _list_parent_directories(old)}
    if existing <= old | old_directories | {MANIFEST}:
        target.rename(staging.with_name("old"))
        staging.rename(target)
    else:
        _merge(staging, target, new, old, overwrite)


def _merge(staging: Path, target: Path, new: list[str], old: set[str], overwrite: bool) -> None:
    """Publishes file by file among the user's own. Top-level files, which describe the rest, go first and come last."""
    folders = _list_parent_directories(new)
    in_the_way = [target / name for name in new if name not in old and os.path.lexists(target / name)]
    in_the_way += [path for path in (target / name for name in folders) if path.is_symlink() or path.is_file()]
    if in_the_way and not overwrite:
        raise MvdetError(f"{in_the_way[0]}: is in the way; the results are in {staging}, or rerun with overwrite=true")
    for path in sorted(in_the_way):
        if os.path.lexists(path):
            spares = (path.with_name(f"{path.stem}.kept{number}{path.suffix}") for number in itertools.count(1))
            spare = path.rename(next(name for name in spares if not os.path.lexists(name)))
            log.warning("%s is not as mvdet wrote it, so it is kept as %s", path, spare.name)
    for name in sorted(old, key=lambda name: name.count("/")):
        (target / name).unlink(missing_ok=True)
    for folder in sorted(_list_parent_directories(old), reverse=True):
        with suppress(OSError):  # it holds a file of the user's
            (target / folder).rmdir()
    for folder in sorted(folders):
        (target / folder).mkdir(exist_ok=True)
    for name in [MANIFEST, *sorted(new, key=lambda name: -name.count("/"))]:
        (staging / name).replace(target / name)
