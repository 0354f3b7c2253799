import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import integers
from pycocotools import mask as coco

from mvdet.io.writers.rle import EncodedMasks, encode_masks, find_runs

PART_NAMES = (("x", "y", None), (), ("a", "b", "c"))


def encode_with_pycocotools(mask):
    rle = coco.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()} if mask.any() else None


def assert_matches_pycocotools(slot_maps, part_maps, is_annotated):
    expected = []
    for index, slot in np.argwhere(is_annotated):
        mask = slot_maps[index] == slot
        parts = {name: mask & (part_maps[index] == part) for part, name in enumerate(PART_NAMES[slot]) if name}
        rles = {name: encode_with_pycocotools(part) for name, part in parts.items() if part.any()}
        expected.append(EncodedMasks(instance=encode_with_pycocotools(mask), area=mask.sum(), parts=rles))
    runs = find_runs(torch.from_numpy(slot_maps), torch.from_numpy(part_maps))
    assert encode_masks(runs, is_annotated, [PART_NAMES[slot] for slot in is_annotated.nonzero()[1]]) == expected


@given(
    arrays(np.int16, (3, 5, 4), elements=integers(-1, 2)),
    arrays(np.int16, (3, 5, 4), elements=integers(0, 2)),
    arrays(bool, (3, 3)),
)
def test_encode_masks_matches_pycocotools(slot_maps, part_maps, is_annotated):
    assert_matches_pycocotools(slot_maps, part_maps, is_annotated)


@pytest.mark.parametrize("dtype", [np.int16, np.int64])
def test_encode_masks_matches_pycocotools_at_each_digit_boundary(dtype):
    lengths = [(1 << bits) + offset for bits in (4, 9, 14, 19) for offset in (-1, 0, 1, 2)]
    lengths = [length for long_run in lengths for length in (long_run, 1, 1, 1)]
    column = np.repeat(np.arange(len(lengths)) % 2 - 1, lengths).astype(dtype)
    assert_matches_pycocotools(column[None, :, None], np.zeros_like(column)[None, :, None], np.ones((1, 1), bool))


def test_encode_masks_accepts_an_image_without_annotations():
    runs = find_runs(torch.full((1, 3, 2), -1), torch.zeros(1, 3, 2, dtype=torch.long))
    assert encode_masks(runs, np.ones((1, 0), bool), []) == []
