"""Running a job of numbered pieces: resumed after a kill, shared among shards, and published whole."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mvdet.errors import MvdetError
from mvdet.io.files import read_json, write_json
from mvdet.io.outputs import writing
from mvdet.io.shared_folder import SharedFolder
from mvdet.pipelines import ledger
from mvdet.pipelines.ledger import Entry, Ledger
from mvdet.pipelines.shards import Shard

log = logging.getLogger(__name__)

SUMMARY = "run.json"
Summary = dict[str, Any]


class Job(ABC):
    """Each piece depends on nothing but its number."""

    key: str
    """A digest of everything that the results depend on."""
    pieces: int
    """How many there are, at the latest once `work` has returned."""

    @abstractmethod
    def work(self, shard: Shard, done: Ledger) -> None:
        """Makes the shard's pieces that are not done yet, in `done.staging`."""

    @abstractmethod
    def summarise(self, entries: Iterator[Entry]) -> Summary:
        """Plain JSON values, with the list `skipped` among them."""

    @abstractmethod
    def finish(self, done: Ledger, summary: Summary) -> None:
        """Writes the files that describe the whole run."""


def run_job(job: Job, shard: Shard, out: str, overwrite: bool, inputs: Iterable[Path | str]) -> tuple[bool, Summary]:
    """Whether `out` is published, and its summary; or, while other shards are unfinished, this shard's."""
    shared = SharedFolder(out, overwrite, job.key, inputs, shard.index, shard.count)
    with writing(out):
        with shared.gate():
            if shard.count > 1 and (summary := _published(Path(out).expanduser(), job.key)):
                return True, summary
            done = Ledger(shared.join(ledger.FOLDER))
        try:
            job.work(shard, done)
        except BaseException:
            with shared.gate():
                if shared.leave() and done.is_empty():
                    shutil.rmtree(shared.work)
            raise
        with shared.gate():
            alone = shared.leave()
            if missing := sum(number not in done for number in range(job.pieces)):
                log.info("%d of %d are left for the other shards, which need the same keys", missing, job.pieces)
            if missing or not alone:
                return False, job.summarise(done.entries(shard.share(job.pieces)))
            summary = job.summarise(done.entries(range(job.pieces)))
            with shared.publishing():
                job.finish(done, summary)
                write_json(done.staging / SUMMARY, summary | {"key": job.key})
                shutil.rmtree(done.folder)
            return True, summary


def give_up(done: Ledger, reason: str) -> MvdetError:
    """For a `finish` that finds every piece skipped: the next run tries them all again."""
    shutil.rmtree(done.staging)
    return MvdetError(reason)


def _published(out: Path, key: str) -> Summary | None:
    """This very run's summary, if the other shards have published it already."""
    with suppress(MvdetError, KeyError, TypeError):
        if (summary := read_json(out / SUMMARY))["key"] == key:
            return {name: value for name, value in summary.items() if name != "key"}
    return None


def follow(steps: Iterable[object], title: str, unit: str, mine: range, done: Ledger) -> None:
    """Takes one step for each of a shard's unfinished pieces, under a progress bar."""
    if finished := sum(number in done for number in mine):
        log.info("Resuming after %d of %d", finished, len(mine))
    deque(tqdm(steps, title, len(mine) or None, initial=finished, unit=unit, disable=None), maxlen=0)


def chunked[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    items = iter(items)
    return iter(lambda: list(islice(items, size)), [])


def in_threads[Item, Result](call: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """As `map`, but the calls run up to twice `workers` ahead. `items` is drawn on the caller's thread."""
    waiting = deque[Future[Result]]()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            waiting.append(pool.submit(call, item))
            if len(waiting) >= 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
