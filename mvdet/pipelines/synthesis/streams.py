"""Device-to-host copies that overlap the device's next batch."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

HIGH_PRIORITY = -1


def copy_to_host(tensor: Tensor) -> Tensor:
    """`tensor.cpu()` for a large tensor, through cached pinned memory. It synchronises the current stream only."""
    if tensor.is_cpu:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def overlap_downloads[Item, Result](
    download: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Result]:
    """As `map(download, items)`, but each call runs on a second stream, once the next item's kernels are queued.

    Args:
        download: May synchronise without stalling the device. It must end with a blocking copy to the host, because
            the item's memory is then reused by the first stream.
        items: Computed lazily on the current stream.
        device: The current device.
    """
    backend = torch.get_device_module(device)
    stream = backend.Stream(priority=HIGH_PRIORITY)

    def download_on_stream(item: Item) -> Result:
        with backend.stream(stream):
            return download(item)

    pending: list[Item] = []
    for item in items:
        if pending:
            yield download_on_stream(pending.pop())
        stream.wait_stream(backend.current_stream(device))
        pending.append(item)
    yield from map(download_on_stream, pending)
