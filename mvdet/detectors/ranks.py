"""This process among those that train together."""

from typing import Any

from torch import distributed


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's value, in their order. It returns once all have called it."""
    values = [value] * world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values
