import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton kernels then run on CPU tensors.


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def benchmark_data():
    folder = Path(os.environ.get("MVDET_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the benchmark data: set MVDET_DATA to its folder")
    return folder


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    """A user's own extractor: raw colours of 8-pixel patches, which train in seconds and need no download."""
    path = tmp_path_factory.mktemp("plugin") / "patches.py"
    path.write_text(
        """
from torch.nn.functional import avg_pool2d, pixel_unshuffle
from mvdet.features.base import Extractor, Features

class Patches(Extractor, name="patches"):
    stride, dimensions = 8, 48

    def forward(self, images):
        return Features.from_map(pixel_unshuffle(avg_pool2d(images, 2), 4), images.shape[-2:])
"""
    )
    return path


@pytest.fixture(scope="session")
def cad_folder(tmp_path_factory):
    """A class of two chairs, and a class of one car whose file is in millimetres and off its origin."""
    import trimesh

    from mvdet.render.shapes.builtin import make_shape

    folder = tmp_path_factory.mktemp("cad")
    (folder / "chair").mkdir()
    for name, kind, seed, scale in (("chair/a", "chair", 0, 1), ("chair/b", "chair", 1, 1), ("car", "car", 0, 1000)):
        mesh = make_shape(kind, seed)
        trimesh.Trimesh((mesh.vertices.numpy() + 0.5) * scale, mesh.faces.numpy()).export(folder / f"{name}.ply")
    return folder


@pytest.fixture(scope="session")
def quick_training(plugin, cad_folder):
    """Arguments of `mvdet train` that take a few seconds."""
    learned = ["close_scenes=24", "wide_scenes=2", "steps=12", "width=16", "batch_patches=512"]
    learned += ["close.width=96", "close.height=96", "wide.width=128", "wide.height=96"]
    search = ["levels=[96,160]", "zoom=96", "second_looks=3", "hypotheses=4", "comparisons=2"]
    return [
        f"data.cad={cad_folder}",
        f"plugins=[{plugin}]",
        "features.name=patches",
        "mix.held_out=2",
        "feature_maps.atlas_views=40",
        *(f"feature_maps.learned.{key}" for key in learned),
        *(f"feature_maps.search.{key}" for key in search),
    ]


@pytest.fixture(scope="session")
def labelled_photos(cad_folder, tmp_path_factory):
    """A COCO set of 30 small scenes, with outlines and viewpoints."""
    from mvdet.commands.main import main

    folder = tmp_path_factory.mktemp("photos") / "set"
    scene = ["width=160", "height=128", "groups=1", "object_size=[0.5,0.7]", "neighbours=0", "occluders=0", "halved=0"]
    arguments = [f"data.cad={cad_folder}", "count=30", "views.elevation=[10,20]", *(f"scene.{key}" for key in scene)]
    assert main(["synth", *arguments, f"out={folder}"]) == 0
    return folder


@pytest.fixture(scope="session")
def quick_dense(quick_training, labelled_photos):
    """`quick_training`'s budget, on photos alone."""
    own = (key for key in quick_training[1:] if "atlas" not in key)
    keys = (key.replace("feature_maps.learned", "dense").replace("feature_maps", "dense") for key in own)
    return [f"data.photos={labelled_photos}", *keys, "trainer.max_epochs=2"]


@pytest.fixture(scope="session")
def quick_model(quick_training, tmp_path_factory):
    from mvdet.commands.main import main

    folder = tmp_path_factory.mktemp("models") / "model"
    assert main(["train", *quick_training, f"out={folder}"]) == 0
    return folder
