"""The camera's faults."""

import torch
from kornia.filters import gaussian_blur2d

from mvdet.render import imaging
from mvdet.render.draws import Draws


def test_the_blur_is_kornia_s_gaussian():
    images, sigma = torch.rand(2, 3, 11, 14), torch.tensor([[0.4], [1.5]])
    taps = (-0.5 * (torch.arange(-3, 4) / sigma) ** 2).softmax(1)[:, None, None]
    torch.testing.assert_close(imaging._blur_images(images, taps), gaussian_blur2d(images, 7, sigma.expand(2, 2)))


def test_pictures_come_out_the_same_one_at_a_time(monkeypatch):
    images = torch.rand(5, 3, 20, 24)
    together = imaging.degrade(images, 1.0, Draws(0))
    monkeypatch.setattr(imaging, "CPU_CHUNK_ELEMENT_COUNT", 1)
    torch.testing.assert_close(imaging.degrade(images, 1.0, Draws(0)), together)
    assert not torch.allclose(together, images, atol=0.01)
