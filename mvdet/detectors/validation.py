"""What every detector's LightningModule shares: AP on the validation shots, with sample pictures."""

from pathlib import Path

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from mvdet.detectors.data.shots import Shot
from mvdet.detectors.ranks import from_all_ranks
from mvdet.evaluation.drawing import contact_sheet, draw_detections
from mvdet.evaluation.matching import judge
from mvdet.evaluation.precision import eleven_point_ap, hit_flags
from mvdet.feature_maps.objects import Detector, Objects
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.lens import Lens
from mvdet.io.photos import write_picture
from mvdet.io.records import Annotation, Detection, Photo, PhotoSet
from mvdet.io.writers.base import corner_and_size
from mvdet.utils.compilation import set_compilation
from mvdet.utils.device import get_total_memory

SAMPLES = 12
SAMPLE_SIDE = 320
DEVICE_BYTES_PER_IMAGE = 2 << 30
"""A GPU validates one image at once for each such amount of its memory, most of which training may hold."""


class DetectorFit(LightningModule):
    """Logs `val/ap`, VOC2007's mean AP, and each class's."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector
        self._seen: dict[int, tuple[Photo, list[Detection]]] = {}
        self._samples: list[Tensor] = []
        self._pending: dict[int, Shot] = {}

    def validation_step(self, batch: tuple[int, Shot], _: int) -> None:
        index, shot = batch
        self._pending[index] = shot
        batch_size = get_total_memory(self.device) // DEVICE_BYTES_PER_IMAGE if self.device.type == "cuda" else 1
        if len(self._pending) >= batch_size:
            self._detect_pending()

    def _detect_pending(self) -> None:
        """Run the detector on the queued shots, as one batch."""
        if not self._pending:
            return
        images = [shot.picture / 255 for shot in self._pending.values()]
        sizes = torch.tensor([image.shape[:0:-1] for image in images], dtype=torch.float32, device=self.device)
        # Geometry needs full precision, and so few images do not repay compilation.
        with torch.autocast(self.device.type, enabled=False), set_compilation(False):
            cameras = intrinsics(self.detector.focal * sizes.amax(1), sizes / 2)
            results = self.detector.batch(images, [Lens(camera) for camera in cameras])
        for (index, shot), objects in zip(self._pending.items(), results, strict=True):
            self._record_detections(index, shot, objects)
        self._pending = {}

    def _record_detections(self, number: int, shot: Shot, objects: Objects) -> None:
        classes = self.detector.classes
        name = str(number)
        found = [
            Detection(name, number, classes[label], label + 1, score, corner_and_size(box))
            for label, score, box in zip(
                objects.labels.tolist(), objects.scores.tolist(), objects.boxes.tolist(), strict=True
            )
        ]
        labels = tuple(
            Annotation(classes[label], corner_and_size(box), difficult=hard)
            for label, box, hard in zip(shot.labels.tolist(), shot.boxes.tolist(), shot.ignored.tolist(), strict=True)
        )
        self._seen[number] = Photo(Path(name), name, number, labels), found
        if len(self._samples) < SAMPLES:
            kept = [detection for detection in found if detection.score >= self.detector.search.threshold]
            self._samples.append(_thumbnail(draw_detections(shot.picture, kept)))

    def on_validation_epoch_end(self) -> None:
        self._detect_pending()
        seen = {number: pair for share in from_all_ranks(self._seen) for number, pair in share.items()}
        truth = PhotoSet(tuple(photo for photo, _ in seen.values()))
        found = [detection for _, detections in seen.values() for detection in detections]
        results = {name: judge(found, truth, name) for name in self.detector.classes}
        aps = {name: eleven_point_ap(hit_flags(r), len(r.targets)) for name, r in results.items() if r.targets}
        if aps:
            self.log("val/ap", sum(aps.values()) / len(aps), prog_bar=True)
            self.log_dict({f"val/ap/{name}": ap for name, ap in aps.items()})
        if self._samples and self.trainer.is_global_zero and self.logger and self.logger.log_dir:
            sheet = contact_sheet(torch.stack(self._samples), columns=4)
            write_picture(Path(self.logger.log_dir, f"samples-{self.current_epoch + 1}.jpg"), sheet)
            if isinstance(self.logger, TensorBoardLogger):
                self.logger.experiment.add_image("val/samples", sheet, self.global_step)
        self._seen, self._samples = {}, []


def _thumbnail(picture: Tensor) -> Tensor:
    scale = SAMPLE_SIDE / max(picture.shape[1:])
    small = resize(picture, [max(round(length * scale), 1) for length in picture.shape[1:]])
    return torch.nn.functional.pad(small, (0, SAMPLE_SIDE - small.shape[2], 0, SAMPLE_SIDE - small.shape[1]), value=255)
