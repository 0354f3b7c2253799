"""Make a run's batches on several threads, write them, and publish the set."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path

import torch

from mvdet.io.skipping import skip
from mvdet.io.writers.base import Row, Writer
from mvdet.pipelines.inputs import iterate_data_files, list_paths
from mvdet.pipelines.jobs import Job, Summary, follow, give_up, in_threads, run_job
from mvdet.pipelines.ledger import Entry, Ledger
from mvdet.pipelines.shards import Shard
from mvdet.pipelines.synthesis import sheet
from mvdet.pipelines.synthesis.plan import Plan, SynthesisBatch
from mvdet.pipelines.synthesis.settings import SynthSettings
from mvdet.pipelines.synthesis.sizing import should_compile
from mvdet.pipelines.synthesis.streams import overlap_downloads
from mvdet.render.catalogue import Catalogue
from mvdet.render.scenes import Scenes
from mvdet.utils.compilation import set_compilation

MAX_THREAD_COUNT = 8
"""More would wait for the GIL: a larger machine runs several shards."""
PIPELINED_DEVICE_TYPES = ("cuda",)
"""On these, one thread renders and the others encode and write. Elsewhere each thread renders its own batches."""


@dataclass(frozen=True)
class SynthResult:
    path: Path
    published: bool
    """False while other shards are unfinished. The figures are then this shard's."""
    pictures: int
    objects: int
    skipped: tuple[str, ...]
    """One line for each background, and each object of a photo, that could not be used."""


def synthesise(settings: SynthSettings, catalogue: Catalogue | None = None) -> SynthResult:
    """Writes a labelled set. A `catalogue` stands in for `data.cad`.

    A killed run goes on where it stopped, when it is started again with the same files and settings.
    """
    shard, data = Shard.find(settings.shard, settings.shards), settings.data
    job = _Synthesis(Plan(settings, catalogue, shard.device(settings.device)))
    inputs = chain(list_paths(settings.model), iterate_data_files(data))
    published, made = run_job(job, shard, settings.out, settings.overwrite, inputs)
    return SynthResult(Path(settings.out), published, made["pictures"], made["objects"], tuple(made["skipped"]))


class _Synthesis(Job):
    """A piece is a batch of the plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.key = plan.key
        self.pieces = plan.batches
        self._image_counts: list[int] = []
        """Of each batch in the latest summary."""

    def work(self, shard: Shard, done: Ledger) -> None:
        plan = self.plan
        writer = plan.create_writer(done.staging)
        shard_indices = shard.share(self.pieces)
        pending_indices = [index for index in shard_indices if index not in done]
        scene_count = plan.batch_size * sum(index < plan.scene_batches for index in pending_indices)

        def write_batch(batch: SynthesisBatch) -> None:
            rows = []
            previews = []
            for name, sample in batch.samples:
                rows.append(writer.write(name, sample))
                previews.append({"file": writer.picture_name(name), "labels": sheet.sheet_labels(sample)})
            done.add(batch.index, {"rows": rows, "previews": previews, "skipped": list(map(skip, batch.skipped))})

        # Each batch gets one of torch's threads, so that one computes while another writes. That also makes the
        # bytes the same for any number of cores, which a sum split over threads would not be.
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with (
                set_compilation(should_compile(scene_count, plan.settings.scene)),
                torch.accelerator.device_index(plan.device.index),
            ):
                if plan.device.type in PIPELINED_DEVICE_TYPES:
                    steps = in_threads(write_batch, _drive_device(plan, pending_indices, writer), MAX_THREAD_COUNT)
                else:
                    steps = in_threads(
                        lambda index: write_batch(_render_batch(plan, index, writer)),
                        pending_indices,
                        min(thread_count, MAX_THREAD_COUNT),
                    )
                follow(steps, "Synthesising", "batch", shard_indices, done)
        finally:
            torch.set_num_threads(thread_count)

    def summarise(self, entries: Iterator[Entry]) -> Summary:
        self._image_counts = []
        object_count = 0
        skipped = list(self.plan.skipped)
        for entry in entries:
            self._image_counts.append(len(entry["rows"]))
            object_count += sum(len(preview["labels"]) for preview in entry["previews"])
            skipped += entry["skipped"]
        image_count = sum(self._image_counts)
        return {"classes": self.plan.classes, "pictures": image_count, "objects": object_count, "skipped": skipped}

    def finish(self, done: Ledger, summary: Summary) -> None:
        if not summary["pictures"]:
            raise give_up(done, summary["skipped"][-1])
        writer = self.plan.create_writer(done.staging)
        writer.finish(lambda: (row for entry in done.entries(range(self.pieces)) for row in entry["rows"]))
        sheet.write_sheet(done.staging, self._select_previews(done), writer.labels)

    def _select_previews(self, done: Ledger) -> Iterator[Row]:
        """Evenly spaced images for the contact sheet. Only the entries that hold them are read."""
        offsets = list(accumulate(self._image_counts, initial=0))
        for image_index in range(0, offsets[-1], max(offsets[-1] // sheet.TILES, 1))[: sheet.TILES]:
            batch_index = bisect_right(offsets, image_index) - 1
            (entry,) = done.entries([batch_index])
            yield entry["previews"][image_index - offsets[batch_index]]


def _render_batch(plan: Plan, index: int, writer: Writer) -> SynthesisBatch:
    if index < plan.scene_batches:
        return plan.download_scenes(index, plan.render_scenes(index), writer)
    return plan.render_views(index)


def _drive_device(plan: Plan, indices: list[int], writer: Writer) -> Iterator[SynthesisBatch]:
    """Render the batches `indices` on the caller's thread alone, since `torch.compile` is not thread-safe.

    Only the scenes are compiled. The shapes of virtual views and of BOP's truncated objects vary from batch to batch.
    """

    def download(item: tuple[int, Scenes]) -> SynthesisBatch:
        with set_compilation(False):
            return plan.download_scenes(*item, writer)

    def render_views(index: int) -> SynthesisBatch:
        with set_compilation(False):
            return plan.render_views(index)

    scenes = ((index, plan.render_scenes(index)) for index in indices if index < plan.scene_batches)
    yield from overlap_downloads(download, scenes, plan.device)
    yield from (render_views(index) for index in indices if index >= plan.scene_batches)
