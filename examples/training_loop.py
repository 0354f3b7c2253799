"""Train a torchvision detector on scenes that are rendered as it goes, with no files in between.

python examples/training_loop.py [STEPS]
"""

import sys

import torch
from torch.utils.data import DataLoader
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

from mvdet.pipelines.synthesis.cad_scenes import CadScenes
from mvdet.pipelines.synthesis.datasets import SceneDataset
from mvdet.pipelines.synthesis.targets import collate
from mvdet.pipelines.synthesis.transforms import AddObjects
from mvdet.render.backdrops import Backdrops
from mvdet.render.catalogue import Catalogue
from mvdet.render.layout import SceneSettings
from mvdet.render.shapes.builtin import make_shape


def train(steps: int = 100, batch: int = 4, workers: int = 2) -> list[float]:
    """Returns each step's loss."""
    # For your own files: load_catalogue("meshes") and Backdrops.from_photos("photos").
    catalogue = Catalogue.of({kind: [make_shape(kind, seed) for seed in range(4)] for kind in ("car", "chair")})
    scenes = CadScenes(catalogue, Backdrops.generated(16), SceneSettings(width=320, height=320))
    loader = DataLoader(SceneDataset(scenes, steps * batch), batch, num_workers=workers, collate_fn=collate)
    add_objects = AddObjects(scenes, chance=0.5)  # works as well on batches of your own photos

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=1 + len(scenes.classes)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    losses = []
    for pictures, targets in loader:
        pictures, targets = add_objects(pictures, targets)
        pictures = [picture.to(device) for picture in pictures]
        targets = [{key: target[key].to(device) for key in ("boxes", "labels")} for target in targets]
        loss = sum(model(pictures, targets).values())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        print(f"step {len(losses)}: loss {losses[-1]:.2f}")
    return losses


if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
