"""What the detectors that are trained by gradient descent share."""

from typing import Any

import torch
from torch import Tensor

from mvdet.detectors.validation import DetectorFit
from mvdet.feature_maps.objects import Detector

WARMUP_FRACTION = 0.03
DECAY_FRACTION = 0.7


class DescentFit(DetectorFit):
    """Warms up, holds the learning rates, and decays them linearly to almost zero at the last of `steps`."""

    def __init__(self, detector: Detector, steps: int) -> None:
        super().__init__(detector)
        self.steps = steps

    def step_number(self, index: int) -> int:
        """Of this epoch's batch `index`, in the whole run."""
        return self.current_epoch * int(self.trainer.num_training_batches) + index

    def compute_learning_rate_factor(self, index: int) -> float:
        """The multiplier of the initial learning rates at this epoch's batch `index`."""
        progress = min((self.step_number(index) + 1) / self.steps, 1)
        return min(progress / WARMUP_FRACTION, 1, (1.01 - progress) / DECAY_FRACTION)

    def scale_learning_rates(self, factor: float | Tensor) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        self.scale_learning_rates(self.compute_learning_rate_factor(index))

    def log_losses(self, losses: dict[str, Tensor], index: int) -> None:
        """Log the scalars of this epoch's batch `index`, every `trainer.log_every_n_steps` optimiser steps.

        `self.log` takes half a millisecond for each value, and the progress bar reads its values at every step. So
        the loggers are called directly, and only the total goes through `self.log`, as a CPU tensor.
        """
        trainer = self.trainer
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        ends_step = (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        is_due = ends_step and interval > 0 and (trainer.global_step + 1) % interval == 0
        if not (is_due or trainer.is_last_batch):
            return
        values = dict(zip(losses, torch.stack(list(losses.values())).detach().cpu(), strict=True))
        self.log("loss", values["loss"], prog_bar=True, logger=False)
        if is_due:
            metrics = {name: float(value) for name, value in values.items()} | {"epoch": self.current_epoch}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step)
                logger.save()


def add_total_loss(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """The scalars `losses`, with their sum as `loss`."""
    return {"loss": torch.stack(list(losses.values())).sum(), **losses}
