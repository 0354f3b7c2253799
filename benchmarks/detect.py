"""Detection beside DETR-R50, and the command's time and memory: `python -m benchmarks.detect [MODEL [PHOTOS]]`.

Each side reads the files, and runs at its own default size. DETR is timed as transformers loads it, in float32, and in
the type that mvdet uses. Most of mvdet's sure detections must be boxes that DETR finds too.

Time depends on how many candidates a photo has. Without a model, one is trained on the built-in shapes with a tenth of
the budget; without photos, scenes of other such shapes stand in.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert, box_iou

from benchmarks.commands import MEMORY, Usage, run_command
from benchmarks.stages import Load, random_detector
from benchmarks.timing import Row, compare, limit_row, print_table, require, seconds, time_rate
from mvdet import DetectSettings, Finder, SynthSettings, TrainSettings, synthesise, with_preset
from mvdet.feature_maps.learned.settings import FULL_BUDGET, LearnedSettings
from mvdet.feature_maps.settings import FeatureMapSettings
from mvdet.io.hub import fetch
from mvdet.io.photos import find_photos
from mvdet.pipelines.allocator import keep_freed_memory
from mvdet.pipelines.demo import built_in_catalogue
from mvdet.pipelines.train_detector import train_detector
from mvdet.precision import fast_dtype
from mvdet.render.layout import SceneSettings

DETR = "facebook/detr-resnet-50"
FEW, MANY, FOLDER = 2, 12, 8


class Detr:
    def __init__(self, dtype: torch.dtype) -> None:
        from transformers import AutoImageProcessor, DetrForObjectDetection  # `make gpu` does without it

        self.name = f"DETR, {str(dtype).removeprefix('torch.')}"
        self.prepare = fetch(AutoImageProcessor.from_pretrained, DETR)
        self.network = fetch(DetrForObjectDetection.from_pretrained, DETR).to(dtype).eval()

    @torch.inference_mode()
    def __call__(self, files: Sequence[Path]) -> list[Tensor]:
        boxes = []
        for photo in (Image.open(file).convert("RGB") for file in files):
            outputs = self.network(self.prepare(photo, return_tensors="pt")["pixel_values"].to(self.network.dtype))
            boxes.append(self.prepare.post_process_object_detection(outputs, 0.1, [photo.size[::-1]])[0]["boxes"])
        return boxes


def rows(model: str | None = None, photos: str | None = None) -> Iterator[Row]:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        model, files = model or _small_model(folder), find_photos(photos or _scenes(folder))
        files = files[:: max(len(files) // MANY, 1)][:MANY]
        default = Finder.load(model, "cpu")
        fast = Finder.load(model, "cpu", search=with_preset(DetectSettings(model, "", ""), "fast").search)
        plain, quick = Detr(torch.float32), Detr(fast_dtype(torch.device("cpu")))
        _require_same_objects(default, quick, files)
        cases = [("", default, plain, files[:FEW]), ("", default, plain, files)]
        cases += [("", default, quick, files)] * (quick.name != plain.name) + [(", preset=fast", fast, quick, files)]
        for preset, finder, peer, some in cases:
            name = f"detection{preset}, {len(some)} photos"
            yield compare(name, partial(finder.batch, some), {peer.name: partial(peer, some)}, 2)
        yield from _command_rows(model, files, Path(folder))


def _command_rows(model: str, files: Sequence[Path], folder: Path) -> Iterator[Row]:
    """Of `mvdet detect` as users run it, pictures included."""

    def detect(photos: Path) -> Usage:
        return run_command("detect", f"model={model}", f"input={photos}", f"out={folder / 'result'}", "overwrite=true")

    def copies(count: int) -> Path:
        (photos := folder / f"{count}-photos").mkdir()
        for number, file in zip(range(count), cycle(files[:FOLDER])):
            shutil.copyfile(file, photos / f"{number}{file.suffix}")
        return photos

    helped, cold = seconds(partial(run_command, "--help")), seconds(partial(detect, files[0]))
    yield limit_row("mvdet --help", "1 s", 1 / helped) | {"seconds": helped}
    yield limit_row("mvdet detect, one photo, cold", "8 s", 8 / cold) | {"seconds": cold}
    (short, least), (long, most) = detect(copies(FOLDER)), detect(copies(10 * FOLDER))
    name = f"mvdet detect, {10 * FOLDER} photos"
    yield limit_row(f"{name}, time", f"10 × {FOLDER}", 10 * short / long) | {"seconds": long}
    yield limit_row(f"{name}, peak memory: {most / 1e9:.1f} GB", f"{FOLDER} photos", least / most, 0.9)
    Image.open(files[0]).convert("RGB").resize((6000, 4000)).save(folder / "large.jpg")
    taken, peak = detect(folder / "large.jpg")
    yield limit_row(f"mvdet detect, 24 megapixels: {peak / 1e9:.1f} GB", "4 GB", MEMORY / peak) | {"seconds": taken}


def throughput_row(device: str) -> Row:
    """With random weights, made to look as often as a trained model does at a photo of two objects."""
    detector = random_detector().to(device)
    detector.search = replace(detector.search, second_looks=5, worth_a_look=0.0, pose_looks=2, worth_posing=0.0)
    finder = Finder(detector)
    photos = list((Load("cpu", 2, 500).pictures()[..., :375, :] * 255).byte()) * finder.batch_size
    name = f"detection, 500×375, {finder.batch_size} at once"
    return time_rate(name, partial(finder.batch, photos), len(photos), device)


def _require_same_objects(finder: Finder, peer: Detr, files: Sequence[Path]) -> None:
    shared = []
    for found, boxes in zip(finder.batch(files), peer(files), strict=True):
        ours = box_convert(torch.tensor([one.bbox for one in found]).view(-1, 4), "xywh", "xyxy")
        shared += (box_iou(ours, boxes.float()) > 0.5).any(1).tolist()
    require(2 * sum(shared) >= len(shared), f"DETR finds {sum(shared)} of mvdet's {len(shared)} objects")


def _small_model(folder: str) -> str:
    recipe = FeatureMapSettings(learned=LearnedSettings().with_budget(FULL_BUDGET, 0.1))
    settings = TrainSettings(f"{folder}/model", feature_maps=recipe)
    train_detector(settings, Path(settings.out), torch.device("cpu"), built_in_catalogue(range(12)))
    return settings.out


def _scenes(folder: str) -> str:
    scene = SceneSettings(500, 375, groups=1, empty=0.3)
    synthesise(SynthSettings(f"{folder}/scenes", count=MANY, scene=scene), built_in_catalogue(range(12, 16)))
    return f"{folder}/scenes/images"


if __name__ == "__main__":
    print_table(rows(*sys.argv[1:]))
