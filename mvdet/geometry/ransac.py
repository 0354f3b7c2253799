"""Poses from matches that are mostly wrong: P3P on sampled triples, scored on a few matches and then on all."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.geometry.camera import unproject
from mvdet.geometry.matches import MIN_INLIERS, Matches, PoseFit, check_pose
from mvdet.geometry.p3p import solve_p3p
from mvdet.geometry.refine import by_coordinate

_FEWEST_PROBES, _MOST_PROBES = 32, 64
"""Every candidate is scored on one match for every two triples, within these limits, drawn by weight.

Few triples can find a pose only where many matches are right, and then few probes tell it from the others.
"""


@torch.no_grad()
def ransac_pose(
    matches: Matches,
    camera: Tensor,
    samples: int = 256,
    prior: Tensor | None = None,
    max_turn: float = 180,
    generator: torch.Generator | None = None,
) -> PoseFit:
    """The best-supported pose of each problem, for cameras (B, 3, 3). Follow it with `refine_pose`.

    Triples are drawn by weight. A candidate is dropped if it lies more than `max_turn` degrees from `prior`
    (B, 3, 3), or puts the object's origin or a matched point behind the camera. A problem left with none gets the
    prior or the identity, one unit ahead, and no inliers.

    Without a generator every problem uses the same fixed draws, so neither the batch nor the padding changes a result.
    """
    matches = by_coordinate(matches).cleaned()
    problems, count = matches.weights.shape
    poses = torch.eye(3, 4, dtype=camera.dtype, device=camera.device).repeat(problems, 1, 1)
    poses[:, 2, 3] = 1
    if prior is not None:
        poses[..., :3] = prior
    found = torch.zeros(problems, dtype=torch.bool, device=camera.device)

    probes = min(max(samples // 2, _FEWEST_PROBES), _MOST_PROBES)
    step = max(1, _budget(camera) // (4 * samples + count))
    for start in range(0, problems if count >= MIN_INLIERS else 0, step):
        part = slice(start, start + step)
        draws = _draws(len(poses[part]), max(samples, probes), camera.device, generator)
        candidates, valid = _candidates(matches[part], camera[part], draws[:, :samples, :3])
        if prior is not None and max_turn < 180:
            trace = (pad(prior[part], (0, 1)).flatten(1)[:, None] @ candidates)[:, 0]
            valid = valid & (trace >= 1 + 2 * math.cos(math.radians(max_turn)))
        best, found[part] = _choose(matches[part], candidates, valid, camera[part], draws[:, :probes, 3])
        poses[part] = best.where(found[part, None, None], poses[part])

    fit = check_pose(matches, camera, poses[..., :3].contiguous(), poses[..., 3].contiguous())
    return PoseFit(fit.rotation, fit.translation, fit.inliers & found[:, None], fit.support * found)


def _budget(like: Tensor) -> int:
    """How many values to work on at once: what the CPU's cache holds, or what keeps a GPU busy."""
    return 1 << (17 if like.is_cpu else 22)


def _draws(problems: int, count: int, device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Numbers (problems, count, 4) in 0..1: random, or else a sequence that fills the hypercube evenly."""
    if generator is not None:
        return torch.rand(problems, count, 4, generator=generator, device=generator.device).to(device, torch.float64)
    # Powers of the root of x⁵ = x + 1, which does for four dimensions what the golden ratio does for one.
    steps = 1.1673039782614187 ** -torch.arange(1, 5, dtype=torch.float64, device=device)
    return (torch.arange(1, count + 1, device=device)[:, None] * steps).frac().expand(problems, -1, -1)


def _sample_triples(weights: Tensor, draws: Tensor) -> Tensor:
    """Indices (B, S, 3) drawn by weights (B, N) without replacement, from uniform draws (B, S, 3)."""
    weights = weights.double()
    ends = weights.cumsum(-1)
    remaining = ends[:, -1:]
    chosen: list[Tensor] = []
    for draw in draws.unbind(-1):
        # Draw from the weight that remains, then step over the stretches already taken, lowest first.
        position = draw * remaining
        for taken in (torch.minimum(*chosen), torch.maximum(*chosen)) if len(chosen) == 2 else chosen:
            width = weights.gather(1, taken)
            position = position + width * (position >= ends.gather(1, taken) - width)
        chosen.append(_locate(ends, position))
        remaining = remaining - weights.gather(1, chosen[-1])
    return torch.stack(chosen, -1)


def _locate(ends: Tensor, positions: Tensor) -> Tensor:
    """The matches (B, S) whose stretches of the summed weights (B, N) hold the positions (B, S)."""
    return torch.searchsorted(ends, positions.contiguous(), right=True).clamp(max=ends.shape[1] - 1)


def _rows(values: Tensor, indices: Tensor) -> Tensor:
    """Rows (B, S) of values (B, N, D), as (B, S, D)."""
    return values.mT.gather(2, indices[:, None].expand(-1, values.shape[-1], -1)).mT


@torch.inference_mode()
def _candidates(matches: Matches, camera: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Flattened [R | t] matrices (B, 12, 2 S) through sampled triples, and which (B, 2 S) exist."""
    triples = _sample_triples(matches.weights, draws).flatten(1)
    points = _rows(matches.points, triples).unflatten(1, (-1, 3))
    rays = unproject(_rows(matches.pixels, triples), camera).unflatten(1, (-1, 3))
    rotations, translations, valid = solve_p3p(points, rays, limit=2)
    poses = torch.cat([rotations.permute(0, 3, 4, 2, 1), translations.permute(0, 3, 2, 1)[:, :, None]], 2)
    valid &= (translations[..., 2] > 0) & ((matches.weights > 0).sum(-1) >= MIN_INLIERS)[:, None, None]
    return poses.flatten(3).flatten(1, 2), valid.mT.flatten(1)


@torch.inference_mode()
def _choose(
    matches: Matches, candidates: Tensor, valid: Tensor, camera: Tensor, jitter: Tensor
) -> tuple[Tensor, Tensor]:
    """The best poses (B, 3, 4) of the valid candidates (B, 12, C), and which problems (B,) have one."""
    ends = matches.weights.double().cumsum(-1)
    count = jitter.shape[1]
    probes = _locate(ends, (torch.arange(count, device=ends.device) + jitter) / count * ends[:, -1:])
    points, pixels = _rows(matches.points, probes), _rows(matches.pixels, probes)
    sample = Matches(points, pixels, torch.ones_like(points[..., 0]), matches.tolerance.gather(1, probes))
    scores = _score(sample, camera, candidates).where(valid, -1)

    # The best few are scored on all the matches.
    scores, finalists = scores.topk(min(scores.shape[1], max(count // 4, scores.shape[1] // 32)))
    candidates = candidates.gather(2, finalists[:, None].expand(-1, 12, -1))
    score, winner = _score(matches, camera, candidates).where(scores >= 0, -1).max(-1)
    return _rows(candidates.mT, winner[:, None]).view(-1, 3, 4), score >= 0


def _score(matches: Matches, camera: Tensor, candidates: Tensor) -> Tensor:
    """Weighted sums (B, C) of 1 - error² over each candidate's inliers; -1 if a match lies behind the camera."""
    # A match's error in tolerances, times its depth, is linear in [R | t]: scoring is three matrix products.
    points = pad(matches.points.mT, (0, 0, 0, 1), value=1)
    rows = camera[:, :2, :, None] - pad(matches.pixels.mT[:, :, None], (0, 0, 2, 0))
    rows /= matches.tolerance[:, None, None]
    shape = candidates.shape[2], points.shape[2]
    step = max(1, _budget(camera) // math.prod(shape))
    # One buffer serves every part: faulting in fresh pages would take longer than the arithmetic.
    buffer = points.new_empty(3, min(step, len(points)), *shape)
    costs, depths = [], []
    for part in (slice(start, start + step) for start in range(0, len(points), step)):
        poses = candidates[part].mT
        x, y, depth = buffer[:, : len(poses)]
        for row, error in zip(rows[part].unbind(1), (x, y), strict=True):
            torch.bmm(poses, (row[:, :, None] * points[part, None]).flatten(1, 2), out=error)
        torch.bmm(poses[..., 8:], points[part], out=depth)
        depths.append(depth.amin(-1))
        errors = x.square_().addcmul_(y, y).div_(depth.square_()).clamp_(max=1)
        costs.append((matches.weights[part, None] @ errors.mT)[:, 0])
    scores = (matches.weights.sum(-1, keepdim=True) - torch.cat(costs)).clamp(min=0)
    return scores.where(torch.cat(depths) > 0, -1).nan_to_num(-1)
