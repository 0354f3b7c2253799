"""Train a torchvision detector on a mixture."""

import torch
from torch import Tensor, nn

from mvdet.detectors.data.batch import Batch
from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.descent import DescentFit, add_total_loss
from mvdet.detectors.fitting import Run
from mvdet.detectors.torchvision.detector import PlainSearch, TorchvisionDetector
from mvdet.detectors.torchvision.settings import TorchvisionSettings
from mvdet.geometry.boxes import box_area
from mvdet.render.layout import BORDER_GREY


class TorchvisionFit(DescentFit):
    detector: TorchvisionDetector

    def __init__(
        self, detector: TorchvisionDetector, mixture: Mixture, settings: TorchvisionSettings, steps: int
    ) -> None:
        super().__init__(detector, steps)
        self.mixture, self.settings = mixture, settings

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self.parameters(), self.settings.learning_rate, weight_decay=self.settings.weight_decay
        )

    def on_train_epoch_start(self) -> None:
        if self.settings.pretrained:  # a few pictures of one source would spoil the statistics
            for layer in self.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()

    def training_step(self, batch: Batch, index: int) -> Tensor:
        # torchvision samples its anchors from the global generator.
        torch.manual_seed(self.mixture.draws(-1, self.step_number(index)).generator.initial_seed())
        # It cannot ignore an object either, so those are painted out.
        hidden = batch.ignored.gather(1, batch.slots.flatten(1).clamp(min=0)).view_as(batch.slots) & (batch.slots >= 0)
        images = batch.images.masked_fill(hidden[:, None], BORDER_GREY)
        counted = (batch.labels >= 0) & ~batch.ignored & (box_area(batch.boxes) > 0)
        targets = [
            {"boxes": boxes[kept], "labels": labels[kept] + 1}
            for boxes, labels, kept in zip(batch.boxes, batch.labels, counted, strict=True)
        ]
        losses = add_total_loss(self.detector.model(list(images), targets))
        self.log_losses(losses, index)
        return losses["loss"]


def train_torchvision(mixture: Mixture, settings: TorchvisionSettings, run: Run) -> TorchvisionDetector:
    scene = settings.scene
    detector = TorchvisionDetector(mixture.classes, settings.name, sorted((scene.width, scene.height)), PlainSearch())
    if settings.pretrained:
        detector.fetch_weights()
    epochs, each = run.schedule(settings.steps)
    loader = mixture.steps(lambda step: mixture.batch(step, settings.batch, scene), each)
    run.fit(TorchvisionFit(detector, mixture, settings, epochs * each), mixture, loader, epochs, gradient_clip_val=10.0)
    return detector
