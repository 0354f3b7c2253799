"""Compose a command's typed config with Hydra, and run it."""

import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mvdet.commands.overrides import explain, prepare, schema_of
from mvdet.commands.table import COMMANDS
from mvdet.errors import MvdetError
from mvdet.pipelines.allocator import keep_freed_memory
from mvdet.pipelines.presets import presets_of

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
"""Inside the package in a wheel, and beside it in a checkout."""


def launch(name: str, arguments: list[str]) -> int:
    """Runs one job, or each of a sweep, and returns the worst exit status."""
    command = COMMANDS[name]
    kind = resolve_name(command.settings)
    schema = schema_of(kind)
    ConfigStore.instance().store(f"{name}_schema", schema, replace=True)
    for preset, keys in presets_of(kind).items():
        ConfigStore.instance().store(preset, keys, "preset", "_global_", replace=True)
    statuses, faults = [0], []
    keep_freed_memory()

    def job(config: DictConfig) -> None:
        try:
            if missing := sorted(OmegaConf.missing_keys(config)):
                raise MvdetError(f"{name} needs {' '.join(f'{key}=…' for key in missing)}, as in: {command.example}")
            statuses.append(resolve_name(command.action)(OmegaConf.to_object(config)))
        except Exception as error:
            faults.append(error)  # Hydra would add lines of its own, and end a sweep

    # Hydra reads its arguments from sys.argv, and would otherwise print errors in its own way and exit.
    argv = [f"mvdet {name}", *prepare(arguments, schema, CONFIGS)]
    with (
        TemporaryDirectory(prefix="mvdet-") as sweep_directory,
        patch.object(sys, "argv", argv),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1", MVDET_SWEEP_DIRECTORY=sweep_directory),
    ):
        try:
            hydra.main(str(CONFIGS), name)(job)()
            if faults:
                raise faults[0]
        except (HydraException, OmegaConfBaseException) as error:
            raise MvdetError(explain(error, name)) from error
    return max(statuses)
