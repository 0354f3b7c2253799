"""Training under signals, a full disk and SLURM's environment variables."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

from mvdet.commands.main import main
from mvdet.commands.termination import Terminated, raise_on_sigterm
from mvdet.detectors.checkpoints import AtomicCheckpointIO
from mvdet.features.base import Extractor

TRAINING_STEP = "mvdet.detectors.dense.fit:VoteFit.on_train_batch_start"


@pytest.fixture(scope="module")
def run_training(quick_dense):
    return lambda out: main(["train", *quick_dense, "data.shots=2", "mix.held_out=1", "device=cpu", f"out={out}"])


@pytest.fixture(scope="module")
def expected_checksum(run_training, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted") / "model"
    assert run_training(out) == 0
    return read_checksum(out)


def read_checksum(model_directory):
    return json.loads((model_directory / "model.json").read_text())["crc32"]


def send_signal_on_call(monkeypatch, target, call_number, signal_number):
    """Patch `target` to send the signal on its `call_number`th call. Returns a list with one item for each call."""
    original = resolve_name(target)
    calls = []

    def send_signal(*args, **kwargs):
        calls.append(None)
        if len(calls) == call_number:
            signal.raise_signal(signal_number)
        return original(*args, **kwargs)

    monkeypatch.setattr(target.replace(":", "."), send_signal)
    return calls


@pytest.mark.parametrize(
    ("target", "call_number"),
    [
        pytest.param("mvdet.detectors.dense.train:harvest_scenes", 1, id="feature_extraction"),
        pytest.param(TRAINING_STEP, 8, id="training"),
        pytest.param("mvdet.detectors.dense.fit:VoteFit.validation_step", 1, id="validation"),
        pytest.param("mvdet.pipelines.train_detector:save_detector", 1, id="saving"),
    ],
)
def test_sigterm_exits_143_and_the_run_resumes(
    target, call_number, run_training, expected_checksum, tmp_path, monkeypatch, capfd
):
    handler = signal.getsignal(signal.SIGTERM)
    send_signal_on_call(monkeypatch, target, call_number, signal.SIGTERM)
    assert run_training(tmp_path / "model") == 143
    assert "run the same command again to resume" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == handler
    assert not (tmp_path / "model").exists()
    assert run_training(tmp_path / "model") == 0
    assert read_checksum(tmp_path / "model") == expected_checksum


def test_sigterm_is_reported_when_a_library_replaces_the_exception():
    with pytest.raises(Terminated), raise_on_sigterm():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ImportError from error


def test_sigterm_ends_a_process_that_swallows_the_exception():
    script = (
        "import contextlib, signal, time; from mvdet.commands import termination\n"
        "termination.CLEANUP_TIMEOUT_SECONDS = 0.1\n"
        "with termination.raise_on_sigterm():\n"
        "    with contextlib.suppress(BaseException): signal.raise_signal(signal.SIGTERM)\n"
        "    time.sleep(600)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 143


@pytest.fixture
def default_sigint_handler():
    """A shell starts its background jobs with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("damage", ["truncated", "overwritten"])
def test_damaged_checkpoint_is_discarded(damage, run_training, expected_checksum, tmp_path, monkeypatch, caplog):
    send_signal_on_call(monkeypatch, TRAINING_STEP, 8, signal.SIGINT)
    assert run_training(tmp_path / "model") == 130
    (checkpoint,) = tmp_path.rglob("last.ckpt")
    data = checkpoint.read_bytes()
    middle = len(data) // 2
    tail = b"" if damage == "truncated" else b"\xff" * 2048 + data[middle + 2048 :]
    checkpoint.write_bytes(data[:middle] + tail)
    assert run_training(tmp_path / "model") == 0
    assert "truncated or corrupt" in caplog.text
    assert read_checksum(tmp_path / "model") == expected_checksum


def test_full_disk_keeps_the_previous_checkpoint(run_training, expected_checksum, tmp_path, monkeypatch, capsys):
    write_bytes = Path.write_bytes

    def fail_second_checkpoint(path, data):
        if path.suffix == ".ckpt" and path.with_name("last.ckpt").exists():
            write_bytes(path, data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fail_second_checkpoint)
        assert run_training(tmp_path / "model") == 1
    assert "free some space" in capsys.readouterr().err
    steps = send_signal_on_call(monkeypatch, TRAINING_STEP, None, None)
    assert run_training(tmp_path / "model") == 0
    assert len(steps) == 6
    assert read_checksum(tmp_path / "model") == expected_checksum


def test_sbatch_variables_and_a_foreign_checkpoint_are_ignored(run_training, expected_checksum, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"state_dict": {}}, "hpc_ckpt_1.ckpt")
    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "train"}.items():
        monkeypatch.setenv(name, value)
    assert run_training(tmp_path / "model") == 0
    assert read_checksum(tmp_path / "model") == expected_checksum


def test_checkpoint_omits_only_frozen_extractor_parameters(tmp_path):
    class TwoLayerExtractor(Extractor, name="two_layers"):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Linear(2, 2, bias=False).requires_grad_(False)
            self.tuned = nn.Linear(2, 2, bias=False)

        def forward(self, images):
            raise NotImplementedError

    module = nn.ModuleDict({"extractor": TwoLayerExtractor(), "head": nn.Linear(2, 2, bias=False)})
    module.head.requires_grad_(False)
    checkpoint_io = AtomicCheckpointIO(module)
    checkpoint_io.save_checkpoint({"state_dict": module.state_dict()}, tmp_path / "last.ckpt")
    assert set(torch.load(tmp_path / "last.ckpt")["state_dict"]) == {"extractor.tuned.weight", "head.weight"}
    torch.testing.assert_close(checkpoint_io.load_checkpoint(tmp_path / "last.ckpt")["state_dict"], module.state_dict())
