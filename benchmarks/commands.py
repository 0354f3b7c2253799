"""The time and memory of a whole `mvdet` command, from a cold start."""

import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks.timing import require

MEMORY = 4e9
"""What the largest inputs must fit in."""
# A process inherits its parent's peak memory, so a small one stands between the benchmark and the command.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


class Usage(NamedTuple):
    seconds: float
    memory: int
    """The peak, in bytes."""


def run_command(*arguments: str) -> Usage:
    command, start = [sys.executable, "-m", "mvdet", *arguments], time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _MEASURE, *command], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    require(done.returncode == 0, f"the command failed: {done.stderr}")
    return Usage(seconds, int(done.stdout))
