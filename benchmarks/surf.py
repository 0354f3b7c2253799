"""SURF beside mahotas: `python -m benchmarks.surf`.

Both search 4 octaves of 4 filters from a step of one pixel, and describe the same number of features. The
descriptors differ: ours are upright with 128 values, and mahotas's are oriented with 64. mahotas takes one picture a
call, so it gets a pool of as many threads as torch has.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from mahotas.features import surf
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.timing import Row, compare, print_table, require
from mvdet.features.surf import Surf


def make_pictures(count: int, height: int, width: int) -> Tensor:
    """Grey clouds (count, 1, H, W) with detail at several scales."""
    torch.manual_seed(0)
    noise = [torch.randn(count, 1, height // cell, width // cell) for cell in (6, 12, 24)]
    layers = torch.stack([interpolate(layer, (height, width), mode="bicubic") for layer in noise])
    return (layers.sum(0) * 0.12 + 0.5).clamp(0, 1)


def row(count: int, height: int, width: int, features: int, device: str) -> Row:
    grey = make_pictures(count, height, width)
    arrays, images = grey[:, 0].double().numpy() * 255, grey.repeat(1, 3, 1, 1).to(device)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:

        def theirs() -> list[np.ndarray]:
            return list(pool.map(lambda array: surf.surf(array, 4, 4, 1, max_points=features), arrays))

        # mahotas drops the features that lie near the border, so it ends with fewer than it is asked for.
        found = theirs()
        extractor = Surf(max_features=max(map(len, found)))
        everything = Surf(max_features=10 * features)(images[:1]).positions[0].cpu()
        gaps = torch.cdist(torch.from_numpy(found[0][:, [1, 0]]).float() + 0.5, everything).amin(1)
        shared = float((gaps < 2).float().mean())
        require(shared > 0.7, f"only {shared:.0%} of mahotas's features lie within 2 pixels of one of ours")
        name = f"SURF, {count} × {width}×{height}, {extractor.max_features} features"
        return compare(name, lambda: extractor(images), {"mahotas": theirs}, 2, device) | {"shared": shared}


def rows(device: str = "cpu") -> list[Row]:
    return [row(1, 480, 640, 1000, device), row(16, 480, 640, 1000, device)]


if __name__ == "__main__":
    print_table(rows())
