"""The vote network as a LightningModule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from mvdet.detectors.data.batch import Batch
from mvdet.detectors.dense.augmentation import FeatureAugmentation, augment_features, sample_feature_augmentation
from mvdet.detectors.dense.harvest import LEVELS, Harvest, Harvester
from mvdet.detectors.dense.losses import vote_losses
from mvdet.detectors.dense.targets import Targets
from mvdet.detectors.descent import DescentFit, add_total_loss
from mvdet.engine.cuda_graph import GraphedFunction
from mvdet.engine.optim import CombinedOptimizer, Muon
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.objects import Detector
from mvdet.render.draws import Draws
from mvdet.utils.device import copy_to_device

GRAPH_DEVICE_TYPES = ("cuda",)
GRAPH_PRECISIONS = ("32-true", "bf16-mixed")
GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")


class CachedBatch(NamedTuple):
    """Selects scenes of one feature cache."""

    cache_index: int
    scene_indices: Tensor
    """(B,) on the CPU"""


def sample_cached_batch(harvests: Sequence[Harvest], patch_count: int, draws: Draws) -> CachedBatch:
    """About `patch_count` patches of one of `harvests`, which is chosen in proportion to its own patch count."""
    weights = torch.tensor([float(harvest.targets.shape[:2].numel()) for harvest in harvests])
    cache_index = int(weights.multinomial(1, generator=draws.generator))
    scene_count, patches_per_scene = harvests[cache_index].targets.shape[:2]
    scene_indices = draws.integers(scene_count, max(patch_count // patches_per_scene, 1))
    return CachedBatch(cache_index=cache_index, scene_indices=scene_indices)


def supports_graph_step(trainer: Trainer) -> bool:
    """Whether `VoteFit.run_step` honours all of the `trainer`'s settings, and its device can capture it."""
    has_gradient_hook = any(
        getattr(type(callback), hook) is not getattr(Callback, hook)
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        for hook in GRADIENT_HOOKS
    )
    return (
        isinstance(trainer.strategy, SingleDeviceStrategy)
        and trainer.strategy.root_device.type in GRAPH_DEVICE_TYPES
        and trainer.precision in GRAPH_PRECISIONS
        and trainer.accumulate_grad_batches == 1
        and trainer.gradient_clip_algorithm in (None, "norm")
        and not has_gradient_hook
        and not torch.is_anomaly_enabled()
    )


class VoteFit(DescentFit):
    """Takes a `CachedBatch` of `harvests`, or a `Batch` of images where the backbone is fine-tuned.

    Where `supports_graph_step` holds, `training_step` replays `run_step` as one CUDA graph for each cache, and
    Lightning's own backward pass and optimiser step are skipped. Its step counts and checkpoints are unchanged.
    """

    def __init__(
        self,
        detector: Detector,
        harvester: Harvester,
        harvests: Sequence[Harvest],
        settings: LearnedSettings,
        steps: int,
    ) -> None:
        super().__init__(detector, steps)
        self.harvester = harvester
        self.harvests = harvests
        self.settings = settings
        self.graph_steps: list[GraphedFunction[dict[str, Tensor]]] = []

    def configure_optimizers(self) -> Optimizer:
        """Muon for the hidden matrices: on a CPU's budget of steps it gets much further than Adam."""
        network = self.harvester.voter.network
        matrices = [parameter for parameter in network.blocks.parameters() if parameter.ndim == 2]
        others = [parameter for parameter in network.parameters() if id(parameter) not in map(id, matrices)]
        groups: list[Any] = [{"params": others}]
        if self.settings.finetune:
            groups.append({"params": list(self.harvester.extractor.parameters()), "lr": self.settings.backbone_rate})
        shared: dict[str, Any] = {"lr": self.settings.learning_rate, "weight_decay": self.settings.weight_decay}
        return CombinedOptimizer(Muon(matrices, **shared), torch.optim.AdamW(groups, fused=True, **shared))

    def on_train_start(self) -> None:
        if self.harvests and supports_graph_step(self.trainer):
            self.graph_steps = [GraphedFunction(partial(self.run_step, cache), self.device) for cache in self.harvests]
        for group in self.trainer.optimizers[0].param_groups:  # A checkpoint has restored the other device's flag.
            group["capturable"] = bool(self.graph_steps) and self.device.type == "cuda"

    def on_train_end(self) -> None:
        # The garbage collector could otherwise destroy a graph during a later capture, which CUDA forbids.
        self.graph_steps = []

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if isinstance(batch, CachedBatch):
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def training_step(self, batch: CachedBatch | Batch, index: int) -> Tensor:
        draws = self.harvester.mixture.draws(-1, self.step_number(index))
        if isinstance(batch, Batch):
            with torch.autocast(self.device.type, enabled=False):
                descriptors, targets = self.harvester.describe(batch, draws)
            augmentation = [copy_to_device(x, self.device) for x in self._sample_augmentation(len(targets), draws)]
            losses = self.compute_losses(self.harvester.voter.standardise(descriptors) * LEVELS, targets, *augmentation)
        else:
            inputs = (batch.scene_indices, *self._sample_augmentation(len(batch.scene_indices), draws))
            if self.graph_steps:
                factor = torch.tensor(self.compute_learning_rate_factor(index), dtype=torch.float32)
                losses = self.graph_steps[batch.cache_index](factor, *inputs)
            else:
                scene_indices, *augmentation = (copy_to_device(tensor, self.device) for tensor in inputs)
                losses = self.compute_losses(*self.harvests[batch.cache_index].select(scene_indices), *augmentation)
        self.log_losses(losses, index)
        return losses["loss"]

    def compute_losses(self, descriptors: Tensor, targets: Tensor, *augmentation: Tensor) -> dict[str, Tensor]:
        """The named losses and their sum, from the fields of a `Harvest` and of a `FeatureAugmentation`."""
        votes = self.harvester.voter.network(augment_features(descriptors, *augmentation))
        return add_total_loss(vote_losses(votes, Targets.unpack(targets)))

    def run_step(
        self, harvest: Harvest, learning_rate_factor: Tensor, scene_indices: Tensor, *augmentation: Tensor
    ) -> dict[str, Tensor]:
        """One whole optimisation step, with no host sync. All the tensors are on the device. Returns the losses."""
        optimizer = self.trainer.optimizers[0]
        optimizer.zero_grad()
        self.scale_learning_rates(learning_rate_factor)
        is_mixed = self.trainer.precision == "bf16-mixed"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            losses = self.compute_losses(*harvest.select(scene_indices), *augmentation)
        with torch.autocast(self.device.type, enabled=False):
            losses["loss"].backward()
            if (max_norm := self.trainer.gradient_clip_val or 0) > 0:
                torch.nn.utils.clip_grad_norm_(self.harvester.voter.network.parameters(), max_norm)
            optimizer.step()
        return {name: loss.detach() for name, loss in losses.items()}

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self.graph_steps:
            super().backward(loss, *args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Callable[[], Any]
    ) -> None:
        if self.graph_steps:
            optimizer_closure()  # Calls `training_step`.
        else:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)

    def _sample_augmentation(self, scene_count: int, draws: Draws) -> FeatureAugmentation:
        return sample_feature_augmentation(scene_count, self.harvester.extractor.dimensions, self.settings, draws)
