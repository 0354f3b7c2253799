"""Which of a file's axes are up and front: as users name them, and as rotations into the object frame."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.io.formats.source import written_path
from mvdet.io.records import class_key

AXES = {sign + letter: torch.eye(3)[i] * int(f"{sign}1") for sign in ("", "-") for i, letter in enumerate("xyz")}


def object_axes(up: str, front: str | None = None, keys: str = "data.up and data.front") -> Tensor:
    """The rotation (3, 3) that takes the named axes to +Y and +Z. `keys` is where the user named them."""
    up = up.strip().lower().removeprefix("+")
    # The default is where Blender's and most Z-up exporters' fronts point.
    front = front.strip().lower().removeprefix("+") if front else {"z": "-y", "-z": "y"}.get(up, "z")
    if up not in AXES or front not in AXES or up[-1] == front[-1]:
        raise MvdetError(f"{keys}: {up} cannot be up with {front} in front; name two of x, y and z, as in z and -y")
    return torch.stack([torch.linalg.cross(AXES[up], AXES[front]), AXES[up], AXES[front]])


def axis_names(rotation: Tensor) -> str:
    """The inverse of `object_axes`, as `up:front`."""
    return ":".join(next(name for name, axis in AXES.items() if axis @ row > 0.5) for row in rotation[1:])


def given_axes(entries: Sequence[str], files: Sequence[Path]) -> dict[Path, Tensor]:
    """The rotations of the files that the entries of `data.axes` name. Of two entries for a file, the later counts."""
    given: dict[Path, Tensor] = {}
    for entry in entries:
        name, *axes = entry.rsplit(":", 2)
        if len(axes) < 2:
            raise MvdetError(f"data.axes: cannot read {entry!r}; write FILE:UP:FRONT, as in data.axes=[stool.obj:z:-y]")
        ending = class_key(f"/{written_path(name)}")
        named = [
            f for f in files if any(class_key(f"/{p.as_posix()}").endswith(ending) for p in (f, f.with_suffix("")))
        ]
        if not named:
            raise MvdetError(f"data.axes: no mesh is called {name}; give a file's name, such as {files[0].name}")
        given |= dict.fromkeys(named, object_axes(axes[0], axes[1], f"data.axes, {name}"))
    return given
