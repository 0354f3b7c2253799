"""What the benchmarks share: one way to time a call, one row format and one table."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

Row = dict[str, Any]
Call = Callable[[], object]

TURNS, TURN_SECONDS = 7, 0.12
"""`compare` gives each side this many turns of at least this long. Slow calls get as few as three."""


def _times(call: Call, device: str, runs: int, budget: float) -> list[float]:
    """The wall times of at least `runs` calls, and of about `budget` seconds of them."""
    times: list[float] = []
    while len(times) < runs or sum(times) < budget:
        start = time.perf_counter()
        call()
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return times


def seconds(call: Call, device: str = "cpu", budget: float = 1.0) -> float:
    """The median wall time of `call`: after one warm-up, at least three runs and about `budget` seconds of them."""
    _times(call, device, 1, 0)
    return statistics.median(_times(call, device, 3, budget))


def compare(name: str, ours: Call, peers: dict[str, Call], target: float, device: str = "cpu") -> Row:
    """Time `ours` beside the fastest of `peers`. The ratio is that peer's time over ours.

    They take turns, so that a machine whose speed drifts slows them alike.
    """
    calls = [ours, *peers.values()]
    slowest = max(_times(call, device, 1, 0)[0] for call in calls)
    turns = [
        [statistics.median(_times(call, device, 1, TURN_SECONDS)) for call in calls]
        for _ in range(TURNS if slowest < 0.4 else 3)
    ]
    our_time, *others = map(statistics.median, zip(*turns, strict=True))
    peer_time, peer = min(zip(others, peers, strict=True))
    return {
        "name": name,
        "peer": peer,
        "ratio": peer_time / our_time,
        "target": target,
        "device": device,
        "seconds": our_time,
        "peer_seconds": peer_time,
    }


def limit_row(name: str, limit: str, ratio: float, target: float = 1, device: str = "cpu") -> Row:
    """A row with no peer, whose ratio is to a `limit`."""
    return {"name": name, "peer": limit, "ratio": ratio, "target": target, "device": device}


def time_rate(name: str, call: Call, item_count: int, device: str, target_rate: int | None = None) -> Row:
    """A row for a `call` that makes `item_count` items. The ratio is to `target_rate` a second, if there is one."""
    duration = seconds(call, device)
    rate = item_count / duration
    name = f"{name}: {rate:,.0f}/s"
    if target_rate is None:
        return {"name": name, "peer": "", "device": device, "seconds": duration}
    return limit_row(name, f"{target_rate:,} a second", rate / target_rate, device=device) | {"seconds": duration}


def require(agree: object, message: str) -> None:
    """Stop if ours and the peer's results differ, since their times would then say nothing."""
    if not agree:
        raise RuntimeError(f"The results disagree: {message}")


def print_table(rows: Iterable[Row]) -> None:
    """Print each row as it arrives."""
    print(f"{'stage':<64}{'peer':<16}{'ours, ms':>10}{'peer, ms':>10}{'ratio':>8}{'target':>8}  device")
    for row in rows:
        times = "".join(f"{row[key] * 1e3:>10.2f}" if key in row else " " * 10 for key in ("seconds", "peer_seconds"))
        ratios = f"{row['ratio']:>8.2f}{row['target']:>8g}" if "ratio" in row else " " * 16
        verdict = "  missed" if row.get("ratio", 0) < row.get("target", 0) else ""
        print(f"{row['name']:<64}{row['peer']:<16}{times}{ratios}  {row['device']}{verdict}", flush=True)
