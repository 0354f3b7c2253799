import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pixel_unshuffle

from mvdet.features.base import Extractor, Features
from mvdet.features.tiles import extract_tiled, tiling


class Blocks(Extractor, name="tested_blocks"):
    stride, dimensions = 4, 48

    def forward(self, images):
        return Features.from_map(pixel_unshuffle(images, 4), images.shape[-2:])


@given(st.floats(0.1, 90), st.floats(0.1, 90), st.integers(8, 40))
def test_tiles_are_put_back_in_their_places(height, width, tile):
    size, tiles = tiling((height, width), tile, Blocks.stride)
    images = torch.rand(2, 3, *size)
    tiled, whole = extract_tiled(Blocks(), images, tiles), Blocks()(images)
    assert all(side / count <= tile + 2 for side, count in zip(size, tiles, strict=True))
    assert torch.equal(tiled.descriptors, whole.descriptors) and torch.equal(tiled.positions, whole.positions)


def test_keypoints_are_found_in_the_whole_picture():
    assert tiling((503.6, 672), 100, None) == ((504, 672), (1, 1))
