"""HOG with 8 view detectors beside OpenCV's: `python -m benchmarks.hog`.

Both slide the same 8 templates of Dalal and Triggs' blocks, 8 pixels at a time, over the same scales.
OpenCV holds one template at a time, so it searches the picture 8 times. It has no HOG from version 5 on, so this
needs `opencv-python-headless<5`.
"""

from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.timing import Row, compare, print_table, require
from mvdet.detectors.hog.detector import HogDetector
from mvdet.detectors.hog.histograms import CELL
from mvdet.detectors.hog.settings import HogSettings
from mvdet.detectors.windows.settings import WindowSearch
from mvdet.detectors.windows.view_bins import ViewBins
from mvdet.geometry.boxes import overlap

BLOCKS = [(7, 7), (9, 5), (11, 5), (9, 5)] * 2
"""Each view's window, in blocks across and down."""
SEARCH = WindowSearch(zoom=1, side=4096, octave=5)


def make_picture(height: int, width: int) -> Tensor:
    """Coloured clouds (3, H, W), uint8, with detail at several scales."""
    torch.manual_seed(0)
    noise = [torch.randn(1, 3, height // cell, width // cell) for cell in (6, 12, 24)]
    layers = torch.cat([interpolate(layer, (height, width), mode="bicubic") for layer in noise])
    return (layers.sum(0) * 30 + 128).clamp(0, 255).byte()


def make_detectors(array: np.ndarray) -> tuple[HogDetector, list["cv2.HOGDescriptor"], Tensor]:
    """Ours and OpenCV's, with each template cut from the picture at half size, and the boxes (8, 4) cut."""
    bins = ViewBins(torch.zeros(8, dtype=torch.long), torch.arange(8) * 45.0, torch.tensor(BLOCKS) + 1.0)
    ours = HogDetector(["object"], bins, replace(HogSettings(), descriptor="blocks", margin=0, search=SEARCH))
    half, theirs, boxes = cv2.resize(array, None, fx=0.5, fy=0.5), [], []
    for number, (across, down) in enumerate(BLOCKS):
        size = ((across + 1) * CELL, (down + 1) * CELL)
        left, top = (half.shape[1] // 24 * CELL * (number % 3), half.shape[0] // 24 * CELL * (number // 3))
        peer = cv2.HOGDescriptor(size, (2 * CELL,) * 2, (CELL,) * 2, (CELL,) * 2, 9, _gammaCorrection=False)
        cut = peer.compute(half, locations=[(left, top)]).ravel()
        template = (cut - cut.mean()) / (cut - cut.mean()).dot(cut)
        peer.setSVMDetector(np.append(template, -0.7).astype(np.float32))
        rows, columns = (
            slice(n - length // 2, n + length // 2 + 1) for n, length in zip(ours.reach, (down, across), strict=True)
        )
        ours.templates[number, :, rows, columns] = torch.from_numpy(template).view(across, down, 36).permute(2, 1, 0)
        theirs.append(peer)
        boxes.append([2 * left, 2 * top, 2 * (left + size[0]), 2 * (top + size[1])])
    ours.biases.fill_(-0.7)
    return ours, theirs, torch.tensor(boxes).float()


def agreement(ours: HogDetector, theirs: list["cv2.HOGDescriptor"], picture: Tensor, array: np.ndarray) -> float:
    """The least correlation, over the views, of the two responses to every window at the picture's own scale."""
    responses, least = ours.respond(ours.build_feature_pyramid([picture], [[1]])[1])[0].cpu(), 1.0
    for response, peer, (across, down) in zip(responses, theirs, BLOCKS, strict=True):
        corners, values = peer.detect(array, hitThreshold=-100, winStride=(CELL, CELL))
        columns, rows = torch.from_numpy(corners // CELL).T
        own = response[rows + ours.reach[0] + down // 2, columns + ours.reach[1] + across // 2]
        least = min(least, float(np.corrcoef(own, values.ravel())[0, 1]))
    return least


def row(height: int, width: int, device: str) -> Row:
    cv2.setNumThreads(torch.get_num_threads())
    picture = make_picture(height, width)
    array, picture = picture.permute(1, 2, 0).contiguous().numpy(), picture.to(device)
    ours, peers, truth = make_detectors(array)
    ours, image = ours.to(device), picture / 255

    def theirs() -> list[tuple[np.ndarray, np.ndarray]]:
        options = {"winStride": (CELL, CELL), "scale": 2 ** (1 / SEARCH.octave), "groupThreshold": 0}
        return [peer.detectMultiScale(array, **options) for peer in peers]

    correlation = agreement(ours, peers, picture, array)
    require(correlation > 0.9, f"the responses correlate by only {correlation:.2f}")
    best = torch.tensor(np.array([boxes[weights.argmax()] for boxes, weights in theirs()])).float()
    best[:, 2:] += best[:, :2]
    for name, boxes in {"OpenCV": best, "mvdet": ours(image).boxes[:8].cpu()}.items():
        require((overlap(truth[:, None], boxes).amax(1) > 0.7).all(), f"{name} misses where a template was cut")
    name = f"HOG, 8 views, {width}×{height}, {len(ours.scales(height, width))} scales"
    return compare(name, lambda: ours(image), {"OpenCV": theirs}, 2, device) | {"correlation": correlation}


def rows(device: str = "cpu") -> list[Row]:
    if not hasattr(cv2, "HOGDescriptor"):
        raise RuntimeError(f"OpenCV {cv2.__version__} has no HOG: install 'opencv-python-headless<5'")
    return [row(480, 640, device), row(1200, 1600, device)]


if __name__ == "__main__":
    print_table(rows())
