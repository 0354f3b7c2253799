"""The small move of a pose that carries a rendering's edges onto the photo's."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.feature_maps.compare.lines import Lines
from mvdet.geometry.camera import project, transform
from mvdet.geometry.refine import rotation_matrix

STEPS = 8
SHARPNESS = 3.5
"""The log-odds of a whole match against none."""
INDEPENDENCE = 0.6
"""What a line counts for, since neighbours see the same edge."""
TURN, SHIFT, DEPTH = 0.18, 0.3, 0.1
"""The expected size of a move: radians, radii, and the log of the distance."""


def align(
    lines: Lines, offsets: Tensor, camera: Tensor, rotation: Tensor, translation: Tensor
) -> tuple[Tensor, Tensor]:
    """Better poses (N, 3, 3), (N, 3). `offsets` (N, K) is how far along its line each edge lies in the given ones.

    No line picks one match. Each pulls towards all its matches near where the pose puts it, within a width that
    narrows to a pixel, so a hidden edge, which matches nothing, does not pull at all.
    """
    shifts, jacobian = lines.shifts - offsets[..., None], _jacobian(lines, camera, rotation, translation)
    ones = camera.new_ones(3)
    damping = torch.cat([ones * TURN, ones[:2] * SHIFT, ones[:1] * DEPTH]).pow(-2).diag()
    move, evidence, widest = jacobian.new_zeros(len(jacobian), 6, 1), SHARPNESS * lines.matches, shifts.shape[-1] / 4.8
    for step in range(STEPS):
        width = widest * (0.8 / widest) ** (step / (STEPS - 1))
        gaps = (shifts - jacobian @ move) / width
        squares = gaps.square()
        belief = (evidence - squares.clamp(max=60) / 2).softmax(-1)
        pull = (belief * gaps).sum(-1, keepdim=True)
        sureness = (1 + pull.square() - (belief * squares).sum(-1, keepdim=True)).clamp(min=0.3)
        weighted = jacobian * (INDEPENDENCE / width * lines.weights * (squares.amin(-1) < 1))[..., None]
        system = (weighted * sureness / width).mT @ jacobian + damping
        move = move + torch.linalg.solve_ex(system, weighted.mT @ pull - damping @ move).result
    turn, shift, depth = move[..., 0].nan_to_num(0, 0, 0).clamp(-1, 1).split([3, 2, 1], -1)
    return rotation_matrix(turn) @ rotation, translation * depth.exp() + pad(shift, (0, 1))


def _jacobian(lines: Lines, camera: Tensor, rotation: Tensor, translation: Tensor) -> Tensor:
    """(N, K, 6) pixels along each line for a turn about the centre, a shift in x and y, and the log of the distance."""
    seen = transform(lines.points, rotation, translation)
    along_ray = (lines.across * (camera[:, None, :2, 2] - project(seen, camera))).sum(-1, keepdim=True)
    slope = torch.cat([lines.across @ camera[:, :2, :2], along_ray], -1) / seen[..., 2:].clamp(min=1e-3)
    turn = torch.linalg.cross(seen - translation[:, None], slope)
    return torch.cat([turn, slope[..., :2], slope @ translation[..., None]], -1)
