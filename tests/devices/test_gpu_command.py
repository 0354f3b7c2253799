import os
from functools import partial

from benchmarks.gpu import Benchmark, run

ROW = {"name": "a rate", "peer": "1 a second", "ratio": 0.5, "target": 1, "device": "cpu"}


def test_failures_hide_no_other_result_and_set_the_exit_status(capsys):
    checks = {"raises": partial(int, "x"), "dies": partial(os._exit, 1), "agrees": partial(str, "fine")}
    assert run([checks], [{"rate": Benchmark(partial(dict, ROW))}]) == 1
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("fine", "a rate", "missed", "Failed: raises, dies"))


def test_a_missed_target_is_no_failure():
    assert run([], [{"rate": Benchmark(partial(dict, ROW))}]) == 0
