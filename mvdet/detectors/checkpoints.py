"""Training checkpoints: written atomically, without frozen backbone weights, and verified before a resume."""

import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor, nn

from mvdet.features.base import Extractor
from mvdet.io.files import atomic_file

log = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a temporary file beside the checkpoint and renames it.

    Lightning's default writes into TMPDIR and moves the file, which is not atomic across file systems.

    Args:
        module: The module being trained. Its extractors' frozen parameters are not saved, and keep their current
            values on loading. With `None`, everything is saved.
    """

    def __init__(self, module: nn.Module | None = None) -> None:
        super().__init__()
        self.module = module

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        for name in self._get_frozen_parameters():
            checkpoint["state_dict"].pop(name, None)
        # Through a buffer, a full disk raises OSError. torch.save to a file raises an opaque RuntimeError.
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        with atomic_file(path) as temporary_path:
            temporary_path.write_bytes(buffer.getvalue())

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        for name, parameter in self._get_frozen_parameters().items():
            checkpoint["state_dict"].setdefault(name, parameter)
        return checkpoint

    def _get_frozen_parameters(self) -> dict[str, Tensor]:
        if self.module is None:
            return {}
        return {
            name: parameter.detach()
            for prefix, submodule in self.module.named_modules(remove_duplicate=False)
            if isinstance(submodule, Extractor)
            for name, parameter in submodule.named_parameters(prefix, remove_duplicate=False)
            if not parameter.requires_grad
        }


def is_checkpoint_usable(path: Path) -> bool:
    """Return whether `path` exists and passes its CRC checks. Logs a warning if it is truncated or corrupt."""
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:
                return True
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError):  # zipfile raises each for a corrupt header
        pass
    log.warning("%s is truncated or corrupt, so this stage restarts from its first step", path)
    return False
