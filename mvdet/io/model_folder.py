"""A model on disk: `model.json` and `model.safetensors`. Loading reads data and nothing else."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from mvdet.errors import MvdetError
from mvdet.io.files import MAX_TEXT_BYTES, atomic_file, check_size, read_json, reading, write_json

FORMAT_VERSION = 2
DESCRIPTION_FILE = "model.json"
TENSOR_FILE = "model.safetensors"
MAX_TENSOR_BYTES = 8 * 2**30


@dataclass(frozen=True)
class SavedModel:
    method: str
    description: dict[str, Any]
    """What the method needs beside its tensors, such as class names."""
    tensors: dict[str, Tensor]
    """On the CPU."""
    config: dict[str, Any]
    """The resolved training config: a record, from which nothing is instantiated."""


def save_model(
    folder: Path | str, method: str, description: dict[str, Any], tensors: dict[str, Tensor], config: dict[str, Any]
) -> None:
    # The clones part tensors that share memory, which safetensors refuses.
    data = safetensors.torch.save({name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()})
    with atomic_file(Path(folder, TENSOR_FILE)) as partial:
        partial.write_bytes(data)
    header = {"format_version": FORMAT_VERSION, "method": method, "crc32": zlib.crc32(data)}
    write_json(Path(folder, DESCRIPTION_FILE), {**header, "description": description, "config": config})


def load_model(folder: Path | str) -> SavedModel:
    folder = Path(folder).expanduser()
    if not (folder / DESCRIPTION_FILE).is_file():
        cause = f"holds no {DESCRIPTION_FILE}" if folder.is_dir() else "no such folder"
        raise MvdetError(f"{folder}: {cause}; give the folder that `mvdet train out=…` wrote")
    try:
        header = read_json(folder / DESCRIPTION_FILE, MAX_TEXT_BYTES)
        if (version := header["format_version"]) > FORMAT_VERSION:
            raise MvdetError(f"{folder}: model format {version} is newer than this mvdet reads; upgrade mvdet")
        check_size(folder / TENSOR_FILE, MAX_TENSOR_BYTES)
        data = (folder / TENSOR_FILE).read_bytes()
        if zlib.crc32(data) != header["crc32"]:
            raise ValueError(f"{TENSOR_FILE} does not match its checksum")
        return SavedModel(header["method"], header["description"], safetensors.torch.load(data), header["config"])
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        cause = f"{DESCRIPTION_FILE} lacks {error}" if isinstance(error, KeyError) else str(error)
        raise MvdetError(f"{folder}: the model is damaged ({cause}); copy it again or retrain") from error


@contextmanager
def restoring(folder: Path | str, saved: SavedModel) -> Iterator[None]:
    """For the block that builds a model's modules. It refuses a description of far more weights than were saved.

    torch reserves a weight before it writes to it, so the refusal comes before any memory is used.
    """
    room = 2 * sum(tensor.numel() for tensor in saved.tensors.values()) + 2**20

    def count(_module: object, _name: str, weights: Tensor) -> None:
        nonlocal room
        room -= max(weights.numel(), 64)  # so that a great many tiny layers count too
        if room < 0:
            raise ValueError(f"{DESCRIPTION_FILE} describes far more weights than {TENSOR_FILE} holds")

    with reading(folder, "a model"), register_module_parameter_registration_hook(count):
        yield
