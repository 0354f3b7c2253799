"""The `device` key."""

import torch

from mvdet.errors import MvdetError


def choose_device(name: str) -> torch.device:
    """`auto` is the GPU where there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (number or "0").isdecimal()):
        raise MvdetError(f"device={name} is unknown: use auto, cpu, cuda or cuda:N")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise MvdetError(f"device={name}: torch sees no such GPU; use device=cpu")
    return torch.device(name)
