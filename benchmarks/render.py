"""Textured renders with mask and XYZ, beside moderngl on llvmpipe: `python -m benchmarks.render`.

`make gpu` runs the `time_` functions. PyTorch3D joins in if MVDET_PYTORCH3D_PYTHON names a Python that has it.
"""

import math
import os
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.opengl import OpenGL
from benchmarks.timing import Row, compare, print_table, require, seconds, time_rate
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.bank import MeshBank
from mvdet.render.lighting import Lights
from mvdet.render.renderer import render
from mvdet.render.rendering import Rendering
from mvdet.render.shapes.solids import sheet
from mvdet.utils.compilation import set_compilation

VIEWS = 8
FORWARD_TARGET_RATE = 70_000
BACKWARD_TARGET_RATE = 40_000
"""Twice the rates of nvdiffrast on an H100."""
MAX_GRADIENT_ERROR = 0.03
NOT_IN_THE_PEER = ("depth", "normals", "parts")
LIGHTS = Lights(torch.tensor([[[-0.4, -0.7, -0.6]]]), torch.full((1, 1, 3), 0.7), torch.full((1, 3), 0.25))


@dataclass(frozen=True)
class Case:
    name: str
    mesh: Mesh
    bank: MeshBank
    rotation: Tensor
    translation: Tensor
    camera: Tensor
    size: tuple[int, int]

    def render(self) -> Rendering:
        index = torch.zeros(len(self.rotation), dtype=torch.int64, device=self.rotation.device)
        pose = self.rotation, self.translation
        return render(self.bank, index, *pose, self.camera, self.size, LIGHTS, samples=1, skip=NOT_IN_THE_PEER)


def make_ring(triangles: int) -> Mesh:
    """A knobbly ring of about so many triangles, with UVs."""
    steps = round(math.sqrt(triangles / 4))
    uv = torch.stack(
        torch.meshgrid(torch.linspace(0, 1, steps + 1), torch.linspace(0, 1, 2 * steps + 1), indexing="ij"), -1
    )
    across, around = (2 * math.pi * uv).unbind(-1)
    tube = 0.3 + 0.05 * torch.sin(5 * around)
    radius = 0.65 - tube * across.cos()
    ring = sheet(torch.stack([radius * around.cos(), radius * around.sin(), -tube * across.sin()], -1))
    return replace(ring, uv=uv.view(-1, 2))


def make_case(triangles: int, size: tuple[int, int], views: int = VIEWS, device: str = "cpu") -> Case:
    """A textured ring that nearly spans the picture's height, seen from random directions."""
    generator = torch.Generator().manual_seed(0)
    texture = interpolate(torch.rand(1, 3, 16, 16, generator=generator), 512, mode="bilinear")[0]
    mesh = replace(make_ring(triangles), materials=(Material(torch.ones(4), (texture * 255).byte(), gloss=0),))
    rotation = view_to_rotation(torch.rand(views, 3, generator=generator) * 360).to(device)
    translation = torch.tensor([0.0, 0, 4], device=device).repeat(views, 1)
    camera = intrinsics(torch.tensor(1.8 * size[0]), torch.tensor(size[::-1]) / 2).to(device)
    name = f"render {triangles:,} triangles at {size[1]}x{size[0]}, {views} view{'s' * (views > 1)}"
    return Case(name, mesh, MeshBank.pack([mesh]).to(device), rotation, translation, camera, size)


def _require_same_geometry(case: Case, mask: Tensor, xyz: Tensor) -> None:
    ours = case.render()
    require((ours.mask != mask).sum() < 0.005 * mask.sum(), f"masks of {case.name}")
    require((ours.xyz.movedim(1, -1) - xyz)[ours.mask & mask].abs().mean() < 1e-3, f"XYZ of {case.name}")


def opengl_row(case: Case) -> Row:
    peer = OpenGL(case.mesh, LIGHTS, case.size, len(case.rotation))
    colour, xyz = map(torch.from_numpy, peer.render(case.rotation, case.translation, case.camera))
    mask = xyz[..., 3] > 0
    _require_same_geometry(case, mask, xyz[..., :3])
    gap = case.render().colour.movedim(1, -1) - colour[..., :3] / 255
    require(gap[mask].abs().mean() < 0.01, f"colours of {case.name}")
    row = compare(
        case.name, case.render, {"llvmpipe": lambda: peer.render(case.rotation, case.translation, case.camera)}, 2
    )
    peer.context.release()
    return row


def pytorch3d_row(case: Case, python: str) -> Row:
    job = {name: getattr(case.mesh, name) for name in ("vertices", "faces", "uv")}
    job |= {"rotation": case.rotation, "translation": case.translation, "camera": case.camera[None], "size": case.size}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.pt"
        torch.save(job | {"texture": case.mesh.materials[0].texture, "threads": torch.get_num_threads()}, path)
        command = [python, "-W", "ignore", "-m", "benchmarks.pytorch3d_peer", str(path)]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
        peer = torch.load(path)
    _require_same_geometry(case, peer["mask"], peer["xyz"])
    ours = seconds(case.render)
    row = {"name": case.name, "peer": "PyTorch3D", "ratio": peer["seconds"] / ours, "target": 100, "device": "cpu"}
    return row | {"seconds": ours, "peer_seconds": peer["seconds"]}


@set_compilation(True)
def time_forward(device: str, view_count: int) -> Row:
    case = make_case(20_000, (256, 256), view_count, device)
    expected = make_case(20_000, (256, 256), view_count).render()
    _require_same_geometry(case, expected.mask.to(device), expected.xyz.movedim(1, -1).to(device))
    require((case.render().colour.cpu() - expected.colour).abs().mean() < 1e-3, f"colours of {case.name}")
    return time_rate(case.name, case.render, view_count, device, FORWARD_TARGET_RATE)


def time_backward(device: str, view_count: int) -> Row:
    """Forward, and backward from colour and XYZ to the pose, with the gradients of edges."""

    def differentiate(case: Case) -> Tensor:
        pose = case.rotation.requires_grad_(), case.translation.requires_grad_()
        rendering = case.render()
        loss = rendering.colour.square().sum() + rendering.xyz.square().sum()
        return torch.cat([gradient.flatten(1) for gradient in torch.autograd.grad(loss, pose)], 1)

    case = make_case(20_000, (256, 256), view_count, device)
    expected = differentiate(make_case(20_000, (256, 256), 4))
    with set_compilation(True):
        error = (differentiate(case)[:4].cpu() - expected).norm() / expected.norm()
        require(error < MAX_GRADIENT_ERROR, f"the pose gradients, by {error:.1%}")
        name = "the same, forward and backward to the pose"
        return time_rate(name, lambda: differentiate(case), view_count, device, BACKWARD_TARGET_RATE)


def rows() -> list[Row]:
    cases = [(triangles, size) for size in [(256, 256), (480, 640)] for triangles in (1_000, 40_000)]
    results = [opengl_row(make_case(*case)) for case in cases]
    if python := os.environ.get("MVDET_PYTORCH3D_PYTHON"):
        # PyTorch3D tests every triangle at every pixel, so it would need over a minute for the last case.
        results += [pytorch3d_row(make_case(*case, views=1), python) for case in cases[:-1]]
    return results


if __name__ == "__main__":
    print_table(rows())
