"""Recover a car's pose from one picture, by gradient descent through the renderer.

python examples/recover_pose.py
"""

import torch
from torch import Tensor

from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import rotation_angle, view_to_rotation
from mvdet.render.bank import MeshBank
from mvdet.render.renderer import render
from mvdet.render.shapes.builtin import make_shape

SIZE, STEPS = 64, 80


def main() -> tuple[float, float]:
    """Print the progress, and return the last errors in degrees and in metres."""
    bank = MeshBank.pack([make_shape("car", seed=1)])
    camera = intrinsics(torch.tensor(1.6 * SIZE), torch.tensor([SIZE / 2, SIZE / 2]))

    def picture(view: Tensor, position: Tensor) -> Tensor:
        return render(bank, torch.tensor([0]), view_to_rotation(view), position, camera, (SIZE, SIZE)).over(0.9)

    true_view, true_position = torch.tensor([50.0, 20, 0]), torch.tensor([0.0, 0, 9])
    photo = picture(true_view, true_position)

    view = torch.tensor([68.0, 10, 8], requires_grad=True)
    position = torch.tensor([0.5, -0.3, 10], requires_grad=True)
    optimiser = torch.optim.Adam([{"params": [view], "lr": 2}, {"params": [position], "lr": 0.1}], betas=(0.7, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for step in range(STEPS):
        optimiser.zero_grad()
        (picture(view, position) - photo).square().mean().backward()
        optimiser.step()
        schedule.step()
        degrees = rotation_angle(view_to_rotation(view), view_to_rotation(true_view)).item()
        metres = (position - true_position).norm().item()
        if step % 10 == 9:
            print(f"step {step + 1}: {degrees:.2f}° and {metres:.3f} m from the truth")
    return degrees, metres


if __name__ == "__main__":
    main()
