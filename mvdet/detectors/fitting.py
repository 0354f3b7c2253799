"""Lightning's Trainer, set up the same way for every detector."""

import logging
import shutil
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Callback, Checkpoint, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger
from pytorch_lightning.plugins.io import CheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from mvdet.detectors.checkpoints import AtomicCheckpointIO, is_checkpoint_usable
from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.environment import ProcessGroupEnvironment, RestoreSigtermHandler, propagate_keyboard_interrupt
from mvdet.detectors.ranks import from_all_ranks, rank, world_size
from mvdet.detectors.validation import DetectorFit as DetectorFit
from mvdet.errors import MvdetError
from mvdet.precision import fast_dtype

log = logging.getLogger(__name__)

EPOCHS = 10
"""A budget of steps is cut into at most this many epochs, each of which ends in a checkpoint."""
FEWEST_STEPS = 50
RESUME = "resume"


@dataclass(frozen=True)
class Run:
    folder: Path
    """Gets `logs/`, and `resume/`, where a killed run finds its work again. All ranks name the same one."""
    device: torch.device
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of Lightning's `Trainer`. `logger` may also be `csv` or `tensorboard`."""
    stage: str = ""

    @property
    def scratch(self) -> Path:
        return self.folder / RESUME / self.stage

    def next_stage(self, name: str) -> "Run":
        """With checkpoints of its own, and without the keys that set this one's length."""
        options = {key: value for key, value in self.options.items() if key not in ("max_steps", "max_epochs")}
        return replace(self, options=options, stage=name)

    def schedule(self, steps: int) -> tuple[int, int]:
        """The epochs, and the steps in each, that spend a budget. `max_steps` replaces the budget."""
        steps = self.options["max_steps"] if self.options.get("max_steps", -1) > 0 else steps
        epochs = min(self.options.get("max_epochs") or 0, steps)
        epochs = epochs if epochs > 0 else min(max(steps // FEWEST_STEPS, 1), EPOCHS)
        return epochs, -(-steps // epochs)

    def fit(
        self, module: DetectorFit, mixture: Mixture, loader: Iterable[Any], epochs: int = 1, **defaults: Any
    ) -> None:
        """Goes on from the last checkpoint, if there is one. `defaults` are the method's own `Trainer` arguments.

        Its `callbacks` and `plugins` are added to those of every run, and to the user's.
        """
        mixture.loader = loader
        with warnings.catch_warnings(), propagate_keyboard_interrupt():
            warnings.filterwarnings("ignore", module=".*(pytorch_lightning|lightning_fabric)")
            trainer = self.trainer(epochs, len(mixture.validation) > 0, module, **defaults)
            checkpoint = self.scratch / "last.ckpt"
            resumed = checkpoint if is_checkpoint_usable(checkpoint) else None
            log.info("%s; the logs are in %s", "Resuming" if resumed else "Fitting", self.folder / "logs")
            trainer.fit(module.train(), datamodule=mixture, ckpt_path=resumed, weights_only=True)
        if "val/ap" in trainer.callback_metrics:
            log.info("Validation AP: %.3f", trainer.callback_metrics["val/ap"])
        module.eval().to(self.device)

    def clean_up(self) -> None:
        """Once the model is saved, nothing is left to resume."""
        from_all_ranks(None)
        if rank() == 0:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def trainer(
        self, epochs: int = 1, validating: bool = True, module: DetectorFit | None = None, **own: Any
    ) -> Trainer:
        mixed = {"cuda": "16-mixed"} if fast_dtype(self.device) == torch.float32 else {self.device.type: "bf16-mixed"}
        devices = 1 if self.device.index is None else [self.device.index]
        defaults: dict[str, Any] = {
            "accelerator": self.device.type,
            "devices": devices,
            "default_root_dir": self.scratch,  # Under SLURM, Lightning loads any hpc_ckpt_*.ckpt that it finds here.
            "max_epochs": epochs,
            "precision": mixed.get(self.device.type, "32-true"),
            "check_val_every_n_epoch": epochs // 2 if epochs % 2 == 0 else max(epochs, 1),
            "num_sanity_val_steps": 0,
            "log_every_n_steps": 10,
            "enable_model_summary": False,
            "enable_progress_bar": sys.stdout.isatty(),
            "use_distributed_sampler": False,
        }
        options: dict[str, Any] = defaults | own | self.options | ({} if validating else {"limit_val_batches": 0})
        if world_size() > 1:
            options |= {"devices": devices, "num_nodes": 1}  # See ProcessGroupEnvironment.
            if options.get("strategy", "auto") in ("auto", "ddp"):
                options["strategy"] = _Ddp(broadcast_buffers=False)
        callbacks = [RestoreSigtermHandler(), *_to_list(own.get("callbacks")), *_to_list(self.options.get("callbacks"))]
        plugins = [ProcessGroupEnvironment(), *_to_list(own.get("plugins")), *_to_list(self.options.get("plugins"))]
        if options.get("enable_checkpointing", True) and not any(isinstance(item, Checkpoint) for item in callbacks):
            callbacks.append(self._create_checkpoint_callback())
            if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
                plugins.append(AtomicCheckpointIO(module))
        options |= {"callbacks": callbacks, "plugins": plugins}
        options["logger"] = self._logger(options.get("logger", "csv"))
        try:
            with warnings.catch_warnings(action="ignore"):
                return Trainer(**options)
        except (TypeError, ValueError, MisconfigurationException) as error:
            raise MvdetError(f"trainer: {error}; its keys are those of Lightning's Trainer") from error

    def _create_checkpoint_callback(self) -> Callback:
        return ModelCheckpoint(self.scratch, "last", save_on_train_epoch_end=True, enable_version_counter=False)

    def _logger(self, choice: Any) -> Logger | bool:
        if choice in ("csv", True):
            return CSVLogger(self.folder / "logs", name="")
        if choice == "tensorboard":
            try:
                return TensorBoardLogger(self.folder / "logs", name="", default_hp_metric=False)
            except ModuleNotFoundError:
                raise MvdetError("trainer.logger=tensorboard needs an extra: install mvdet[tensorboard]") from None
        if isinstance(choice, str):
            raise MvdetError(f"trainer.logger={choice} is unknown: use csv, tensorboard or false")
        return choice


def _to_list(value: Any) -> list[Any]:
    """Normalise a `Trainer` argument that takes `None`, one object or a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


class _Ddp(DDPStrategy):
    """A method that is solved rather than descended has no gradients to share, and torch would refuse to wrap it."""

    def configure_ddp(self) -> None:
        if self.model is not None and any(parameter.requires_grad for parameter in self.model.parameters()):
            super().configure_ddp()
