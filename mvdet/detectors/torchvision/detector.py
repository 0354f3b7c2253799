"""A torchvision detection model behind mvdet's interface."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor
from torchvision import models

from mvdet.errors import MvdetError
from mvdet.feature_maps.objects import Detector, Objects
from mvdet.io.model_folder import SavedModel


@dataclass(frozen=True)
class PlainSearch:
    threshold: float = 0.5


class TorchvisionDetector(Detector):
    """`size` is the shorter and the longer side that pictures are scaled to, unless the model has one of its own."""

    method = "torchvision"

    def __init__(self, classes: Sequence[str], name: str, size: Sequence[int], search: PlainSearch) -> None:
        super().__init__()
        if name not in (names := models.list_models(models.detection)):
            raise MvdetError(f"torchvision.name={name} is unknown: use {', '.join(names)}")
        self.classes, self.name, self.size, self.search = tuple(classes), name, tuple(size), search
        self.model: Any = models.get_model(name, weights_backbone=None, num_classes=len(classes) + 1)
        if self.model.transform.fixed_size is None:
            self.model.transform.min_size, self.model.transform.max_size = (size[0],), size[1]
        heads = getattr(self.model, "roi_heads", self.model)
        heads.score_thresh = 0.01
        for extra in (f"{job}_{part}" for job in ("mask", "keypoint") for part in ("roi_pool", "head", "predictor")):
            setattr(heads, extra, None)

    def fetch_weights(self) -> None:
        """COCO's, but for the layers that depend on the number of classes."""
        try:
            weights = models.get_model_weights(self.name)["DEFAULT"].get_state_dict(check_hash=True, weights_only=True)
        except OSError as error:
            raise MvdetError(
                f"cannot download the weights of {self.name} ({error}): connect to download.pytorch.org once, "
                "or train from nothing with torchvision.pretrained=false"
            ) from error
        # Keys that the model lacks stay in, since torchvision renames those of its older files as it loads them.
        own = self.model.state_dict()
        fitting = {key: value for key, value in weights.items() if key not in own or own[key].shape == value.shape}
        self.model.load_state_dict(fitting, strict=False)

    def forward(self, image: Tensor, camera: Tensor, distortion: Tensor | None = None) -> Objects:
        (found,) = self.model([image])
        kept = found["labels"] > 0
        return Objects(found["labels"][kept] - 1, found["scores"][kept], found["boxes"][kept])

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "name": self.name, "size": self.size, "search": asdict(self.search)}

    @classmethod
    def restore(cls, saved: SavedModel) -> "TorchvisionDetector":
        facts = saved.description
        detector = cls(facts["classes"], facts["name"], facts["size"], PlainSearch(**facts["search"]))
        detector.load_state_dict(saved.tensors)
        return detector.eval()
