"""Every stage beside its fastest peer: `python -m benchmarks.speed`."""

import json
from argparse import ArgumentParser
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from benchmarks.timing import Row, print_table
from mvdet.pipelines.allocator import keep_freed_memory

STAGES = ("render", "potemkin_speed", "pose", "surf", "hog", "clustering", "synth", "train", "scaling")


def _stage_rows(stage: str, *arguments: str | None) -> list[Row]:
    keep_freed_memory()  # as every command does
    return list(import_module(f"benchmarks.{stage}").rows(*arguments))


def rows(model: str | None, photos: str | None) -> Iterator[Row]:
    # A process for each stage: the peers' libraries crash one that they share.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for stage in STAGES:
            yield from pool.submit(_stage_rows, stage).result()
        yield from pool.submit(_stage_rows, "detect", model, photos).result()


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--json", help="a file for the rows")
    parser.add_argument("--model", help="a trained model to time detection with; else a small one is trained")
    parser.add_argument("--photos", help="a folder of photos for it; else scenes are rendered")
    options, measured = parser.parse_args(), list[Row]()
    print_table(measured.append(row) or row for row in rows(options.model, options.photos))
    if options.json:
        Path(options.json).write_text(json.dumps(measured, indent=1), encoding="utf-8")
