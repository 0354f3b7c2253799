"""`mvdet train`: choose the method, and publish its model folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch

from mvdet import __version__
from mvdet.detectors.fitting import RESUME
from mvdet.detectors.ranks import rank, world_size
from mvdet.errors import MvdetError
from mvdet.io.files import list_files
from mvdet.io.outputs import output_folder
from mvdet.pipelines.fingerprint import fingerprint, plugin_sources
from mvdet.pipelines.inputs import iterate_data_files, list_paths
from mvdet.pipelines.plugins import import_plugins
from mvdet.pipelines.train_settings import TrainSettings
from mvdet.pipelines.training.cluster import held_by_first_rank, joined, processes_to_start, start_processes


def train(settings: TrainSettings) -> Path:
    """Trains a model, and returns its folder. A killed run goes on where it stopped, given the same files and keys."""
    if (count := processes_to_start(settings)) > 1:
        start_processes(train, settings, count)
        return Path(settings.out)
    import_plugins(settings.plugins)
    with (
        joined(settings) as device,
        held_by_first_rank(lambda: _staging(settings)) as folder,
    ):
        _run(settings, folder, device)
    return Path(settings.out)


def _run(settings: TrainSettings, folder: Path, device: torch.device) -> None:
    # Each branch has slow imports of its own.
    if settings.study.name:
        from mvdet.pipelines.experiments.run import run_study

        if world_size() > 1:
            raise MvdetError("an experiment runs in one process: leave out trainer.devices and the launcher")
        run_study(settings, folder, device)
    elif settings.method != "potemkin":
        from mvdet.pipelines.train_detector import train_detector

        train_detector(settings, folder, device)
    elif rank() == 0:
        from mvdet.pipelines.train_potemkin import train_potemkin

        train_potemkin(settings.data, settings.potemkin_fit, folder, settings.seed, device, asdict(settings))


@contextmanager
def _staging(settings: TrainSettings) -> Iterator[Path]:
    """A failed run leaves its folder behind only if there is work in it to resume."""
    models = list_paths(settings.potemkin, settings.infer.model, settings.feature_maps.statistics)
    inputs = list(dict.fromkeys([*models, *iterate_data_files(settings.data)]))
    with output_folder(settings.out, settings.overwrite, _compute_resume_key(settings, inputs), inputs) as folder:
        try:
            yield folder
        except BaseException:
            if not (folder / RESUME).exists():
                shutil.rmtree(folder)
            raise


def _compute_resume_key(settings: TrainSettings, inputs: list[Path]) -> str:
    """Return a digest of `settings`, and of the files and directories `inputs`."""
    out = Path(settings.out).expanduser().resolve()
    files: set[Path] = set()
    for path in inputs:
        if path.is_dir():  # It may contain `out`, whose earlier results are not inputs.
            files.update(file for file in list_files(path) if not file.resolve().is_relative_to(out))
        else:
            files.add(path)
    options = replace(settings, overwrite=False)
    return fingerprint(__version__, world_size(), options, sorted(files), plugin_sources(settings.plugins))
