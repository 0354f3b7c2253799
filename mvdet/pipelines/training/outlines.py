"""Outlines for objects that have only a box, from a box-prompted SAM 2."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms.v2.functional import normalize
from tqdm import tqdm

from mvdet.errors import MvdetError
from mvdet.io.files import read_json, write_json
from mvdet.io.formats.masks import decode_segmentation
from mvdet.io.hub import fetch
from mvdet.io.photos import read_photo
from mvdet.io.records import Annotation, Photo
from mvdet.io.writers.labels import encode_mask
from mvdet.pipelines.synthesis.hiding import box_masks
from mvdet.pipelines.training.settings import InferSettings
from mvdet.precision import fast_dtype

log = logging.getLogger(__name__)

SIDE = 1024
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def with_outlines(photos: Sequence[Photo], settings: InferSettings, device: torch.device) -> tuple[Photo, ...]:
    lacking = [photo for photo in photos if any(map(_lacks_outline, photo.annotations))]
    if len(lacking) > settings.most_photos:
        log.info("Outlining %d of %d photos; infer.most_photos sets how many", settings.most_photos, len(lacking))
        lacking = [lacking[n * len(lacking) // settings.most_photos] for n in range(settings.most_photos)]
    segmenter = Segmenter(settings, device)
    done = {photo.id: segmenter.complete(photo) for photo in tqdm(lacking, "Outlining", unit="photo", disable=None)}
    return tuple(done.get(photo.id, photo) for photo in photos)


def _lacks_outline(label: Annotation) -> bool:
    return label.mask is None and not (label.parts or label.crowd or label.difficult)


class Segmenter:
    def __init__(self, settings: InferSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device

    @cached_property
    def model(self) -> Any:
        try:
            from transformers import Sam2Model
        except ImportError:
            raise MvdetError("outlining boxes needs an extra: install mvdet[sam], or label outlines") from None
        model: Any = fetch(Sam2Model.from_pretrained, self.settings.segmenter, use_safetensors=True)
        return model.to(self.device, fast_dtype(self.device)).eval()

    @torch.inference_mode()
    def __call__(self, picture: Tensor, boxes: Tensor) -> list[Tensor]:
        """A mask (H, W) within each of the boxes (N, 4) of a picture (3, H, W) uint8."""
        height, width = picture.shape[1:]
        square = interpolate(picture[None], SIDE, mode="bilinear", antialias=True).to(self.device) / 255
        prompts = boxes * SIDE / boxes.new_tensor([width, height] * 2)
        logits = self.model(
            pixel_values=normalize(square, *IMAGENET).to(self.model.dtype),
            input_boxes=prompts[None].to(self.device),
            multimask_output=False,
        ).pred_masks[0]
        return [
            (interpolate(one[None].float(), (height, width), mode="bilinear")[0, 0].cpu() > 0)
            & box_masks(box[None], (height, width))[0]
            for one, box in zip(logits, boxes, strict=True)
        ]

    def complete(self, photo: Photo) -> Photo:
        boxes = [(x, y, x + w, y + h) for x, y, w, h in (a.bbox for a in photo.annotations if _lacks_outline(a))]
        key = sha256(photo.path.read_bytes() + json.dumps([boxes, self._identity]).encode()).hexdigest()
        file = Path(self.settings.cache, "outlines", f"{key}.json").expanduser() if self.settings.cache else None
        if file and file.is_file():
            shapes = read_json(file)
        else:
            masks = self(read_photo(photo.path), torch.tensor(boxes, dtype=torch.float32))
            shapes = [encode_mask(mask.numpy()) for mask in masks]
            if file:
                write_json(file, shapes)
        outlines = (partial(decode_segmentation, rle, tuple(rle["size"][::-1]), photo.path) for rle in shapes)
        labels = (replace(a, mask=next(outlines)) if _lacks_outline(a) else a for a in photo.annotations)
        return replace(photo, annotations=tuple(labels))

    @cached_property
    def _identity(self) -> list[Any]:
        """A name on the hub, or a folder's files as they now are."""
        files = sorted(Path(self.settings.segmenter).glob("*"))
        return [self.settings.segmenter, *((file.name, file.stat().st_mtime_ns) for file in files)]
