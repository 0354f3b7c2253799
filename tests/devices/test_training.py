import csv
from dataclasses import replace

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from torch.nn.functional import avg_pool2d, pixel_unshuffle
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mvdet.detectors.data import workload
from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.data.photos import make_shot
from mvdet.detectors.dense import fit
from mvdet.detectors.dense.detector import DenseDetector
from mvdet.detectors.dense.harvest import Harvester
from mvdet.detectors.dense.targets import patch_targets
from mvdet.detectors.dense.train import fit_harvests, harvest_scenes
from mvdet.detectors.fitting import Run
from mvdet.engine.cuda_graph import WARMUP_CALL_COUNT, GraphedFunction
from mvdet.feature_maps.background import BackgroundStatistics
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.settings import SearchSettings
from mvdet.features.base import Extractor, Features
from mvdet.io.records import Annotation
from mvdet.precision import fast_dtype
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from tests.devices.checks import count_ops

CPU = torch.device("cpu")
SETTINGS = LearnedSettings(
    close=SceneSettings(width=48, height=48, close_ups=0.7),
    wide=SceneSettings(width=64, height=48),
    close_scenes=7,
    wide_scenes=5,
    width=16,
    dilations=[1, 2],
    steps=16,
    batch_patches=150,
)
HOST_OPS = (
    "lift_fresh",  # torch.tensor, and indexing by a list
    "_local_scalar_dense",  # Tensor.item, and bool(tensor)
    "nonzero",
    "masked_select",
    "repeat_interleave",
    "prod",  # Its gradient counts the zeros on the host.
    "equal",
)


class PatchColours(Extractor, name="patch_colours"):
    stride = 8
    dimensions = 48

    def forward(self, images):
        return Features.from_map(pixel_unshuffle(avg_pool2d(images, 2), 4), images.shape[-2:])


class HostAccessRecorder(TorchDispatchMode):
    """Records the ops that would make a host sync or a host-to-device copy on a GPU."""

    def __init__(self):
        super().__init__()
        self.op_count = 0
        self.violations = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        has_mask_index = name.startswith("index") and any(
            isinstance(leaf, torch.Tensor) and leaf.dtype == torch.bool for leaf in tree_leaves(args[1])
        )
        self.op_count += 1
        if name in HOST_OPS or has_mask_index:
            self.violations.append(name)
        return op(*args, **(kwargs or {}))


def make_harvester(device, validation_count=0, statistics=None):
    torch.manual_seed(0)
    image = torch.randint(128, (3, 60, 80), dtype=torch.uint8)
    image[:, 10:40, 20:60] += 127
    shot = make_shot(image, [Annotation("thing", (20, 10, 40, 30), azimuth=30, elevation=10)], [None], ["thing"])
    mixture = Mixture(["thing"], {"real": [shot]}, validation=[shot] * validation_count, device=device)
    voter = LearnedVoter(PatchColours.dimensions, 1, SETTINGS.width, SETTINGS.dilations)
    search = SearchSettings(levels=[64], zoom=48, second_looks=2, hypotheses=2)
    detector = DenseDetector(["thing"], PatchColours(), voter, search).to(device)
    return detector, Harvester(mixture, detector, statistics)


def train_network(directory, device, validation_count=0, **options):
    """The change of the network's weights, as one vector."""
    detector, harvester = make_harvester(device, validation_count)
    run = Run(directory, device, {"precision": "32-true", "max_epochs": 2, "logger": False} | options)
    initial = torch.nn.utils.parameters_to_vector(detector.voter.parameters()).detach()
    fit_harvests(detector, harvester, harvest_scenes(harvester, SETTINGS, run), SETTINGS, run)
    return torch.nn.utils.parameters_to_vector(detector.voter.parameters()).detach() - initial


@pytest.fixture
def graph_calls(monkeypatch):
    """Selects the graph step on the CPU too, where it runs uncaptured. Lists the `GraphedFunction` of each call."""
    calls = []
    original = GraphedFunction.__call__

    def record_call(self, *arguments):
        calls.append(self)
        return original(self, *arguments)

    monkeypatch.setattr(fit, "GRAPH_DEVICE_TYPES", ("cpu", "cuda"))
    monkeypatch.setattr(GraphedFunction, "__call__", record_call)
    return calls


def test_graphed_function_runs_once_per_call(device):
    total = torch.zeros(2, device=device)
    accumulate = GraphedFunction(lambda value: total.add_(value) * 2, device)
    results = [accumulate(torch.full((2,), float(value))).tolist() for value in range(1, 7)]
    assert results == [[value * (value + 1)] * 2 for value in range(1, 7)]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_graph_step_matches_lightning_step(device, graph_calls, monkeypatch, tmp_path, precision):
    options = {"precision": precision, "gradient_clip_val": 2.0, "validation_count": 2}
    actual = train_network(tmp_path / "graph", device, **options)
    monkeypatch.setattr(fit, "GRAPH_DEVICE_TYPES", ())
    expected = train_network(tmp_path / "lightning", device, **options)
    assert len(graph_calls) == SETTINGS.steps
    assert len(set(graph_calls)) == 2
    assert min(map(graph_calls.count, graph_calls)) > WARMUP_CALL_COUNT + 1
    is_float32 = device.type == "cpu" and precision == "32-true" and fast_dtype(device) == torch.float32
    tolerance = 1e-3 if is_float32 else 0.1  # bfloat16 and TF32 amplify the rounding of the learning rate.
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_graph_step_resumes_from_checkpoint(device, graph_calls, tmp_path):
    class Interrupt(Exception):
        pass

    def interrupt_second_epoch(module, batch, index):
        if module.current_epoch == 1 and index == 3:
            raise Interrupt

    expected = train_network(tmp_path / "uninterrupted", device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit.VoteFit, "on_train_batch_end", lambda self, _, *rest: interrupt_second_epoch(self, *rest))
        with pytest.raises(Interrupt):
            train_network(tmp_path / "resumed", device)
    graph_calls.clear()
    actual = train_network(tmp_path / "resumed", device)
    assert len(graph_calls) == SETTINGS.steps // 2
    assert (actual - expected).norm() <= (0 if device.type == "cpu" else 0.1) * expected.norm()


@pytest.mark.parametrize(("accumulation", "expected_steps"), [(1, [2, 5, 8, 11, 14]), (2, [2, 5])])
def test_losses_are_logged_once_per_interval(device, graph_calls, tmp_path, accumulation, expected_steps):
    train_network(tmp_path, device, logger="csv", log_every_n_steps=3, accumulate_grad_batches=accumulation)
    (path,) = tmp_path.glob("logs/*/metrics.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == expected_steps
    terms = [float(value) for name, value in rows[-1].items() if name not in ("loss", "step", "epoch")]
    assert sum(terms) == pytest.approx(float(rows[-1]["loss"]), abs=1e-3)


def test_graph_step_has_no_host_access(graph_calls, monkeypatch, tmp_path):
    recorder = HostAccessRecorder()
    run_step = fit.VoteFit.run_step

    def record_step(self, *arguments):
        with recorder:
            return run_step(self, *arguments)

    monkeypatch.setattr(fit.VoteFit, "run_step", record_step)
    train_network(tmp_path, CPU, max_steps=2)
    assert recorder.op_count > 500
    assert recorder.violations == []


class GradientCallback(Callback):
    def on_after_backward(self, trainer, module):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 2},
        {"precision": "64-true"},
        {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"},
        {"strategy": "ddp_spawn", "devices": 2},
        {"callbacks": [GradientCallback()]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_graph_step_is_refused_for_unsupported_options(graph_calls, tmp_path, options):
    assert fit.supports_graph_step(Run(tmp_path, CPU).trainer())
    assert not fit.supports_graph_step(Trainer(accelerator="cpu", logger=False, **options))


@pytest.mark.parametrize(("gigabytes", "expected"), [(80, 256), (8, 79)])
def test_batch_size_follows_gpu_memory(monkeypatch, gigabytes, expected):
    monkeypatch.setattr(workload, "get_total_memory", lambda _: gigabytes * 10**9)
    assert workload.choose_batch_size(SceneSettings(width=224, height=224), torch.device("cuda")) == expected


def test_encoding_has_constant_op_count():
    statistics = BackgroundStatistics(torch.randn(5, PatchColours.dimensions), torch.ones(5), torch.ones(5) / 5)
    _, harvester = make_harvester(CPU, statistics=statistics)
    small, large = (harvester.mixture.batch(0, count, SETTINGS.close) for count in (2, 64))
    assert count_ops(lambda: harvester.describe(small, Draws(0))) == count_ops(
        lambda: harvester.describe(large, Draws(0))
    )


def test_patch_targets_match_cpu_without_host_access(device):
    batch = make_harvester(CPU)[1].mixture.batch(0, 4, SETTINGS.close)
    with HostAccessRecorder() as recorder:
        expected = patch_targets(batch, 8)
    assert recorder.violations == []
    torch.testing.assert_close(patch_targets(batch.to(device), 8).cpu(), expected, equal_nan=True)


def test_photo_batch_matches_cpu(device):
    settings = replace(SETTINGS.close, occluders=0)
    actual, expected = (make_harvester(target)[1].mixture.batch(0, 8, settings) for target in (device, CPU))
    assert (actual.images.cpu() - expected.images).abs().mean() < 0.03
    assert (actual.slots.cpu() != expected.slots).float().mean() < 0.01
    torch.testing.assert_close(actual.boxes.cpu(), expected.boxes, atol=1.01, rtol=0)
