"""Every quality figure of docs/potemkin.md: python -m benchmarks.potemkin_quality [eth80] [cad] [chairs] [parts]

`eth80` and `cad` read the benchmark data in MVDET_DATA. `eth80` is scored by the `tools/score.py` beside that folder.
`pictures` redraws the turning chairs in docs/images.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as rle
from torch import Tensor
from torch.nn.functional import avg_pool2d

from mvdet.evaluation.drawing import contact_sheet
from mvdet.geometry.boxes import box_centre, box_of_mask, box_size
from mvdet.geometry.outlines import pixel_grid
from mvdet.geometry.viewpoint import angle_gap
from mvdet.io.photos import to_image, write_picture
from mvdet.io.records import Annotation
from mvdet.io.sets import open_set
from mvdet.pipelines.train_potemkin import gather_examples
from mvdet.potemkin.examples import Objects, mesh_examples, render_objects
from mvdet.potemkin.fit import fit_potemkin
from mvdet.potemkin.frames import sample_pixels
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.selection import overlap_score
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.potemkin.synthesis import Synthesiser, read_source, virtual_views
from mvdet.render.catalogue import load_catalogue
from mvdet.render.shapes.builtin import make_shape

DATA = Path(os.environ.get("MVDET_DATA", Path(__file__).parents[2] / "shared" / "data"))
MULTI = PotemkinSettings()
BASIC = PotemkinSettings(variant="basic", steps=0)
GLOBAL = PotemkinSettings(variant="global", symmetric=False)
PICTURED = (101, 102, 107)
UNSEEN = range(1000, 1012)
"""Seeds of the built-in shapes that are only ever tested on."""


def ring(count: int, elevation: float) -> Tensor:
    return torch.tensor([(360 / count * step, elevation, 0.0) for step in range(count)])


def in_box(images: Tensor, masks: Tensor, mode: str = "bilinear") -> Tensor:
    """Images (V, C, H, W) at 128², centred on their masks' boxes and scaled by the longer side, as score.py does."""
    boxes = box_of_mask(masks)[:, None, None]
    points = box_centre(boxes) + pixel_grid(128, 128, boxes) * box_size(boxes).amax(-1, keepdim=True) / 2
    return sample_pixels(images.float(), points, "zeros", mode)


def colour_errors(pictures: Tensor, masks: Tensor, real: Objects) -> Tensor:
    """(V,) the mean absolute difference of RGB in 0..1, inside the real masks."""
    inside = in_box(real.masks[:, None], real.masks, "nearest")[:, 0]
    errors = (in_box(pictures, masks) - in_box(real.pictures, real.masks)).abs().mean(1)
    return (errors * inside).sum((1, 2)) / inside.sum((1, 2))


def with_parts(annotation: Annotation) -> Annotation:
    """The label of one of car1's level views, with the parts that eth80_car1_parts.json has for it."""
    drawn = json.loads(Path(__file__).with_name("eth80_car1_parts.json").read_text(encoding="utf-8"))["views"]
    if (boxes := drawn.get(f"{annotation.azimuth:g}")) is None:
        return annotation
    names, canvas = ["side", *boxes], Image.new("L", (256, 256))
    draw = ImageDraw.Draw(canvas)
    for name in boxes:
        for box in boxes[name]:
            (draw.ellipse if name == "wheels" else draw.rectangle)(box, fill=names.index(name))
    return replace(annotation, parts={name: lambda n=n: np.asarray(canvas) == n for n, name in enumerate(names)})


def eth80() -> None:
    everything = [(photo, label) for photo in open_set(DATA / "eth80").photos for label in photo.annotations]
    car1 = [pair for pair in everything if pair[1].instance == "car1"]
    level = [pair for pair in car1 if pair[1].elevation == 0]
    tested = [pair for pair in everything if pair[1].instance != "car1" and pair[1].elevation == 0]
    print("eth80: IoU at 22.5° / 45° (share of the pairs made), and colour error")
    for name, objects, settings in [
        ("one global homography", level, GLOBAL),
        ("16 level views, no part labels", level, MULTI),
        ("16 level views, 8 with part labels", [(photo, with_parts(label)) for photo, label in level], MULTI),
        ("all 41 views, no part labels", car1, MULTI),
        ("16 level views, never mirrored", level, replace(MULTI, symmetric=False)),
    ]:
        examples, bins = gather_examples(objects, [], settings)
        model = fit_potemkin(examples, settings, "car", bins=bins)
        print(f"  {name:<38}{eth80_row(model, tested)}", flush=True)


def eth80_row(model: PotemkinModel, tested: Sequence[Any]) -> str:
    real = {label.id: read_source(model, photo, label) for photo, label in tested}
    rows, errors = [], {1: [], 2: []}
    for photo, source in tested:
        others = [label for _, label in tested if label.instance == source.instance]
        near = [label for label in others if 0 < abs(angle_gap(label.azimuth, source.azimuth)) < 50]
        views = torch.tensor([(label.azimuth, 0.0, 0.0) for label in near])
        for made in virtual_views(model, photo, source, views, mirror=False):
            for number, (azimuth, elevation, _) in enumerate(made.views.tolist()):
                picture, mask = made.pictures[number, None], made.masks[number, None]
                target = next(label for label in near if label.azimuth == azimuth)
                steps = round(abs(angle_gap(azimuth, source.azimuth)) / 22.5)
                errors[steps].append(float(colour_errors(picture, mask, real[target.id])))
                encoded = rle.encode(np.asfortranarray(mask[0].numpy(), np.uint8))
                row = {"source_annotation_id": source.id, "azimuth": azimuth, "elevation": elevation}
                rows.append(row | {"segmentation": encoded | {"counts": encoded["counts"].decode()}})
    with tempfile.TemporaryDirectory() as folder:
        virtual = Path(folder, "virtual.json")
        virtual.write_text(json.dumps({"annotations": rows}), encoding="utf-8")
        command = [DATA.parent / "tools" / "score.py", "synthesis", DATA / "eth80" / "annotations.json", virtual]
        near, far = json.loads(subprocess.check_output([sys.executable, *command])).values()
    colours = " / ".join(f"{np.mean(values):.4f}" for values in errors.values())
    return f"{near['iou']:.3f} / {far['iou']:.3f} ({near['made']:g} / {far['made']:g})   {colours}"


def turned(model: PotemkinModel, real: Objects, steps: int) -> tuple[Tensor, Tensor, Objects]:
    """A ring of views, turned `steps` each way on white: the pictures, the true labels moved, and the real views."""
    count = len(real.views)
    sources = torch.arange(count).repeat(2)
    targets = (sources + torch.tensor([-steps, steps]).repeat_interleave(count)) % count
    views, own = real.views[targets], model.part_names != ("whole",) and model.kind == "layered"
    flipped = model.route(real.views[sources], views)[0]
    made = Synthesiser(model, real if own else replace(real, parts=None)).make(
        views, flipped, sources, torch.ones(1, 3, 1, 1)
    )
    labels = made.parts
    if len(model.part_names) == 1:
        # One homography knows no parts, so their labels ride along as a picture.
        numbers = Objects(real.parts[:, None].expand(-1, 3, -1, -1).float(), real.masks, real.views)
        with torch.no_grad():
            moved = model(model.prepare(numbers), views, sources, flipped)
        labels = (moved.colour / moved.alpha.clamp(min=0.01))[:, 0].round().char().where(made.masks, -1)
    return made.pictures, labels, real[targets]


def cad() -> None:
    """A second set of cars, with clean outlines and seen from a little above."""
    views, meshes = ring(16, 8.0), load_catalogue(DATA / "cad", classes=["car"]).meshes
    examples, tested = mesh_examples(meshes[:1], views, False), [render_objects(mesh, views) for mesh in meshes[1:]]
    print(f"CAD cars, fitted on one and tested on {len(tested)}: IoU at 22.5° / 45°, and colour error")
    for name, settings in [("one global homography", GLOBAL), ("no part labels", MULTI)]:
        model, scores = fit_potemkin(examples, settings, "car"), []
        for pictures, labels, real in (turned(model, car, steps) for car in tested for steps in (1, 2)):
            first, second = (in_box(mask[:, None], mask, "nearest")[:, 0] for mask in (labels >= 0, real.masks))
            overlaps = first.minimum(second).sum((1, 2)) / first.maximum(second).sum((1, 2))
            scores.append((overlaps.mean(), colour_errors(pictures, labels >= 0, real).mean()))
        (near, near_error), (far, far_error) = torch.tensor(scores).view(-1, 2, 2).mean(0)
        print(f"  {name:<38}{near:.3f} / {far:.3f}   {near_error:.4f} / {far_error:.4f}", flush=True)


def chairs() -> None:
    views = ring(12, 20.0)
    tested = [render_objects(make_shape("chair", seed), views) for seed in UNSEEN[:6]]
    fits = [(10, [1, 4]), (11, [2, 11]), (12, [1, 2]), (13, [10, 7])]
    print("Built-in chairs, fitted on two views of one and turned by 30°: overlap (eq. 9) and pixel error")
    for name, settings in [("multi-primitive", MULTI), ("basic", BASIC), ("one global homography", GLOBAL)]:
        settings, scores = replace(settings, views=views[:, :2].tolist()), []
        for seed, chosen in fits:
            model = fit_potemkin(mesh_examples([make_shape("chair", seed)], views[chosen]), settings, "chair")
            for pictures, labels, real in (turned(model, chair, 1) for chair in tested):
                both = (in_box(parts[:, None] + 1, parts >= 0, "nearest")[:, 0] - 1 for parts in (labels, real.parts))
                scores.append((overlap_score(*both, 6), colour_errors(pictures, labels >= 0, real).mean()))
        print("  {:<38}{:.3f}   {:.4f}".format(name, *torch.tensor(scores).mean(0)), flush=True)


def parts() -> None:
    views = ring(12, 20.0)
    print("Part transfer to unseen built-in shapes: the share of pixels right, with 1 / 8 exemplars in a bin")
    for kind in ("chair", "car"):
        tested, shares = [render_objects(make_shape(kind, seed), views) for seed in UNSEEN], []
        for count in (1, 8):
            examples = mesh_examples([make_shape(kind, seed) for seed in range(count)], views)
            model = fit_potemkin(examples, replace(MULTI, steps=0), kind)
            with torch.no_grad():
                right = [(model.prepare(replace(real, parts=None)).parts == real.parts)[real.masks] for real in tested]
            shares.append(f"{torch.cat(right).float().mean():.1%}")
        print(f"  {kind:<38}{' / '.join(shares)}", flush=True)


def pictures() -> None:
    """Rewrites docs/images/chairs-turning.*: three unseen chairs, each turned from one picture and its outline."""
    model = fit_potemkin(
        mesh_examples([make_shape("chair", seed) for seed in range(8)], ring(16, 20.0)), MULTI, "chair"
    )
    views, size, rows = ring(1, 20.0).repeat(13, 1), (200, 140), []
    views[:, 0] = torch.linspace(11, 59, 13)
    for seed in PICTURED:
        photo = render_objects(make_shape("chair", seed), views[6:7], 448)
        made = Synthesiser(model, replace(photo, parts=None)).make(
            views, views[:, 0] < 0, backgrounds=torch.ones(1, 3, 1, 1), size=(400, 400), fill=0.92
        )
        rows.append(avg_pool2d(made.pictures, 2)[..., 30 : 30 + size[1]])
    folder, shown = Path(__file__).parents[1] / "docs" / "images", range(0, 13, 2)
    captions = [""] * 2 * len(shown) + ["the photo" if n == 6 else f"{views[n, 0] - 35:+.0f}°" for n in shown]
    write_picture(
        folder / "chairs-turning.png", contact_sheet(torch.cat([row[shown] for row in rows]), captions, len(shown))
    )
    first, *rest = (to_image(frame).quantize(64) for frame in torch.cat(rows, -1)[[*range(13), *range(11, 0, -1)]])
    first.save(folder / "chairs-turning.gif", save_all=True, append_images=rest, duration=90, loop=0)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (eth80, cad, chairs, parts)}
    for chosen in sys.argv[1:] or sections:
        (sections | {"pictures": pictures})[chosen]()
