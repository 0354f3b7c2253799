import pytest
import timm
import torch

from mvdet.errors import MvdetError
from mvdet.features.dino import Dino


@pytest.fixture(scope="module")
def dino():
    extractor = Dino()
    extractor.fetch_weights()
    return extractor


def test_descriptors_are_timms_patch_tokens(dino):
    reference = timm.create_model(dino.backbone_name, pretrained=True, dynamic_img_size=True).eval()
    images = torch.nn.functional.interpolate(torch.rand(2, 3, 9, 12), (84, 112), mode="bicubic").clamp(0, 1)
    with torch.inference_mode():
        expected = reference.forward_features((images - dino.mean) / dino.std)[:, reference.num_prefix_tokens :]
        found = dino(images).descriptors[..., : expected.shape[-1]]
    assert torch.cosine_similarity(found, expected, dim=-1).mean() > 0.99


def test_positions_are_in_the_callers_pixels_and_gradients_reach_them(dino):
    images = torch.rand(1, 3, 30, 60, requires_grad=True)
    features = dino(images)
    features.descriptors[..., 0].sum().backward()
    assert features.grid == (2, 4)
    assert features.positions[0, [0, -1]].tolist() == [[7.5, 7.5], [52.5, 22.5]]
    assert images.grad.abs().sum() > 0


def test_an_empty_batch(dino):
    assert dino(torch.rand(0, 3, 28, 28)).descriptors.shape == (0, 4, dino.dimensions)


def test_a_model_cannot_name_a_repository_to_fetch():
    with pytest.raises(MvdetError, match="unknown backbone"):
        Dino("hf-hub:someone/something")
