"""Dense DINOv2 patch features, through timm."""

from contextlib import nullcontext
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn.functional import interpolate, scaled_dot_product_attention

from mvdet.errors import MvdetError
from mvdet.features.base import Extractor, Features
from mvdet.io.hub import fetch
from mvdet.precision import fast_autocast, fast_dtype

CACHED_SCORES = 450_000
"""How many attention scores stay in a CPU core's cache."""


class CacheSizedAttention(nn.Module):
    """timm's attention, a few heads at a time: on a CPU in bfloat16 that halves the time of torch's fused kernel."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = attention.qkv, attention.proj, attention.num_heads

    def forward(self, tokens: Tensor, **_: Any) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if tokens.is_cpu and tokens.dtype == torch.bfloat16:
            step = max(torch.get_num_threads() * CACHED_SCORES // tokens.shape[1] ** 2, 1)
            groups = (part.flatten(0, 1).split(step) for part in (query * query.shape[-1] ** -0.5, key, value))
            mixed = torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in zip(*groups, strict=True)]).view(query.shape)
        else:
            mixed = scaled_dot_product_attention(query, key, value)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Dino(Extractor, name="dino"):
    """The last layer's patch tokens of a DINOv2 model. Gradients reach the pictures."""

    stride: int
    backbone: Any

    def __init__(self, backbone: str = "vit_small_patch14_reg4_dinov2.lvd142m") -> None:
        super().__init__()
        # Only a name from timm's own list: others would make timm fetch what a model folder names.
        if backbone not in timm.list_pretrained("*dinov2*"):
            raise MvdetError(f"unknown backbone {backbone}: choose from {', '.join(timm.list_pretrained('*dinov2*'))}")
        self.backbone_name = backbone
        self.backbone = timm.create_model(backbone, dynamic_img_size=True, num_classes=0, weight_init="skip")
        for block in self.backbone.blocks:
            block.attn = CacheSizedAttention(block.attn)
        self.dimensions = self.backbone.embed_dim
        self.stride = self.backbone.patch_embed.patch_size[0]
        for name in ("mean", "std"):
            values = torch.tensor(self.backbone.pretrained_cfg[name])[:, None, None]
            self.register_buffer(name, values, persistent=False)
        self.requires_grad_(False).eval()

    def fetch_weights(self) -> None:
        file = fetch(hf_hub_download, f"timm/{self.backbone_name}", filename="model.safetensors")
        timm.models.load_pretrained(self.backbone, self.backbone.pretrained_cfg | {"file": file}, num_classes=0)

    def forward(self, images: Tensor) -> Features:
        return self._after(len(self.backbone.blocks), images)

    def local(self, images: Tensor) -> Features:
        """The last quarter of the layers forget how a thing is turned."""
        return self._after(len(self.backbone.blocks) * 3 // 4, images)

    def _after(self, layers: int, images: Tensor) -> Features:
        height, width = images.shape[-2:]
        rows, columns = max(round(height / self.stride), 1), max(round(width / self.stride), 1)
        if len(images) == 0:
            return Features.from_map(images.new_zeros(0, self.dimensions, rows, columns), (height, width))
        if (height, width) != (rows * self.stride, columns * self.stride):
            images = interpolate(images, (rows * self.stride, columns * self.stride), mode="bilinear")
        tuning = self.backbone.pos_embed.requires_grad  # small updates would be lost on bfloat16 weights
        dtype = torch.float32 if tuning else fast_dtype(images.device)
        if self.backbone.pos_embed.dtype != dtype:
            # Converted weights must stay usable with gradients, whichever mode the first call came in.
            with torch.inference_mode(False):
                self.backbone.to(dtype)
        standardised = ((images - self.get_buffer("mean")) / self.get_buffer("std")).to(dtype)
        with fast_autocast(images.device) if tuning else nullcontext():
            (tokens,) = self.backbone.forward_intermediates(
                standardised, [layers - 1], norm=True, stop_early=True, output_fmt="NLC", intermediates_only=True
            )
        return Features.from_map(tokens.to(images.dtype).mT.unflatten(2, (rows, columns)), (height, width))
