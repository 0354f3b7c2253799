"""`make gpu`: run the CUDA tests, check every stage against the CPU, and time each beside its target for an H100.

Needs no network. MVDET_DATA, if set, supplies the meshes and backgrounds of the scene and training rows. The exit
status is 1 if a check fails; a missed target is only marked. With the argument `cpu` it tries itself out on small
loads. More arguments choose checks and benchmarks by name.

Compilation takes most of the time. So the checks, and a first call of every benchmark, run side by side in processes of
their own. The benchmarks are then timed one at a time, in the same processes.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks import detect, potemkin_speed, render, scenes, stages, synth, train
from benchmarks.gpu_checks import build_checks, run_device_tests
from benchmarks.timing import Row, print_table

type Task = Callable[[], Any]

TIMEOUT_SECONDS = 470
CHECK_PROCESS_COUNT = 2
CONCURRENT_THREAD_COUNT = 2


class Benchmark(NamedTuple):
    measure: Callable[[], Row | list[Row]]
    warm_up: Task | None = None
    """Fills the compilation caches. None is `measure` itself."""


def build_benchmark_groups(device: str) -> list[dict[str, Benchmark]]:
    """Each group shares a process."""
    view_count = 4 if device == "cpu" else 256
    synth_warm_up = partial(synth.time_command, device, synth.MIN_COMPILED_SCENE_COUNT if device != "cpu" else 4)
    return [
        {"render_rate": Benchmark(partial(render.time_forward, device, view_count))},
        {"render_backward_rate": Benchmark(partial(render.time_backward, device, view_count))},
        {"close_scene_rate": Benchmark(partial(scenes.time_close_scenes, device, view_count))},
        {"wide_scene_rate": Benchmark(partial(scenes.time_wide_scenes, device, view_count // 4))},
        {"synth_command": Benchmark(partial(synth.time_command, device), synth_warm_up)},
        {"train_command": Benchmark(partial(train.time_command, device), partial(train.time_command, device, 10))},
        {"warp_ratio": Benchmark(partial(potemkin_speed.time_forward_against_compiled_kornia, view_count, device))},
        {
            "warp_backward_ratio": Benchmark(
                partial(potemkin_speed.time_backward_against_compiled_kornia, view_count, device)
            )
        },
        {
            "layered_draw_rate": Benchmark(partial(potemkin_speed.time_draw, view_count, device)),
            "blended_draw_rate": Benchmark(partial(potemkin_speed.time_blended_draw, view_count, device)),
            "feature_rates": Benchmark(partial(stages.time_feature_stages, device, view_count)),
            "detection_rate": Benchmark(partial(detect.throughput_row, device)),
        },
    ]


class Worker:
    """A process that is replaced after a failure, since a kernel's fault leaves CUDA unusable."""

    def __init__(self, deadline: float, failures: list[str]) -> None:
        self.deadline = deadline
        self.failures = failures
        self.executor: ProcessPoolExecutor | None = None

    def run(self, name: str, task: Task, thread_count: int) -> Any:
        """The result of `task` on `thread_count` of torch's threads, or None if it fails. Prints one line."""
        start = time.monotonic()
        if self.executor is None:
            self.executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.process_id = self.executor.submit(os.getpid).result()
        try:
            result = self.executor.submit(_run_task, task, thread_count).result(self.deadline - time.monotonic())
            report = result if isinstance(result, str) else "done"
        except Exception as error:
            print(error.__cause__ or repr(error), file=sys.stderr)
            self.failures.append(name)
            result = None
            report = f"FAILED: {type(error).__name__}"
            if isinstance(error, TimeoutError):
                os.kill(self.process_id, signal.SIGKILL)
            self.close()
        print(f"{name:<32}{time.monotonic() - start:>5.0f} s  {report}", flush=True)
        return result

    def close(self) -> None:
        if self.executor:
            self.executor.shutdown()
        self.executor = None


def _run_task(task: Task, thread_count: int) -> Any:
    torch.set_num_threads(thread_count)
    os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(thread_count)  # for commands
    result = task()
    torch.cuda.empty_cache()
    return result


def run(check_groups: Sequence[Mapping[str, Task]], benchmark_groups: Sequence[Mapping[str, Benchmark]]) -> int:
    """Print the results, and return the exit status."""
    failures: list[str] = []
    start = time.monotonic()
    warm_up_groups = [
        {f"{name} (warm-up)": benchmark.warm_up or benchmark.measure for name, benchmark in group.items()}
        for group in benchmark_groups
    ]
    groups = [*warm_up_groups, *check_groups]
    workers = [Worker(start + TIMEOUT_SECONDS, failures) for _ in groups]

    def run_group(worker: Worker, tasks: Mapping[str, Task]) -> None:
        for name, task in tasks.items():
            worker.run(name, task, CONCURRENT_THREAD_COUNT)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run_group, workers, groups))
    rows: list[Row] = []
    for worker, group in zip(workers, benchmark_groups, strict=False):
        for name, benchmark in group.items():
            if f"{name} (warm-up)" not in failures:
                result = worker.run(name, benchmark.measure, torch.get_num_threads()) or []
                rows += [result] if isinstance(result, dict) else result
    with ThreadPoolExecutor(len(workers) or 1) as pool:
        list(pool.map(Worker.close, workers))
    print()
    print_table(rows)
    verdict = f"Failed: {', '.join(failures)}." if failures else "Every check passed."
    print(f"\n{verdict} It took {time.monotonic() - start:.0f} s.")
    return 1 if failures else 0


def main(device: str = "cuda", *names: str) -> int:
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU: run this on a machine with CUDA")
    checks = list(build_checks(device).items())
    check_groups = [dict(checks[start::CHECK_PROCESS_COUNT]) for start in range(CHECK_PROCESS_COUNT)]
    check_groups.append({"tests": run_device_tests})
    benchmark_groups = build_benchmark_groups(device)
    known_names = [name for group in (*check_groups, *benchmark_groups) for name in group]
    if not set(names) <= set(known_names):
        sys.exit(f"The checks and benchmarks are: {' '.join(known_names)}")

    def select[T](groups: Sequence[Mapping[str, T]]) -> list[dict[str, T]]:
        return [{name: task for name, task in group.items() if name in (names or known_names)} for group in groups]

    print(device if device == "cpu" else torch.cuda.get_device_name(device), "with torch", torch.__version__)
    return run(select(check_groups), select(benchmark_groups))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
