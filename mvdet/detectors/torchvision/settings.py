"""The settings of `method=torchvision`."""

from dataclasses import dataclass, field

from mvdet.render.layout import SceneSettings


@dataclass(frozen=True)
class TorchvisionSettings:
    name: str = "fasterrcnn_mobilenet_v3_large_fpn"
    """A builder in `torchvision.models.detection`."""
    pretrained: bool = True
    """Start from its COCO weights, which torchvision downloads."""
    scene: SceneSettings = field(
        default_factory=lambda: SceneSettings(width=512, height=384, groups=2, object_size=[0.15, 0.95], empty=0.1)
    )
    """Photos are searched at this size too."""
    steps: int = 2000
    batch: int = 8
    learning_rate: float = 2e-4
    weight_decay: float = 0.05
