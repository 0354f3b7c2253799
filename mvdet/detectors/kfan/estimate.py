"""One bin's k-fan, from windows on its objects. No part is labelled: they are chosen, and then placed by EM."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, normalize, one_hot

from mvdet.detectors.kfan.detector import KfanDetector
from mvdet.detectors.kfan.inference import moves

ITERATIONS = 3
TEXTURE_ITERATIONS = 10
PRIOR_VARIANCE = 1.0
"""Of a part's place in the window, in cells², before any example."""


def estimate_background(detector: KfanDetector, windows: Tensor) -> None:
    """Sets the background from one-hot windows (N, 16, h, w) without objects, by clustering their patches."""
    side, kinds = 2 * detector.settings.radius + 1, len(detector.textures)
    counts = avg_pool2d(windows, side, divisor_override=1).movedim(1, -1).flatten(0, 2)
    detector.background = normalize(counts.sum(0) + 1, 1, 0)
    # The clusters start as ranges of the number of cells without an edge.
    members = counts[:, 0].argsort(stable=True).argsort() * kinds // len(counts)
    for _ in range(TEXTURE_ITERATIONS):
        seen = one_hot(members, kinds).to(counts).T @ counts + side**2 * detector.background
        detector.textures = (normalize(seen, 1) / detector.background).log()
        members = (counts @ detector.textures.T).argmax(1)


def estimate_fan(detector: KfanDetector, number: int, windows: Tensor, weights: Tensor) -> None:
    """Sets bin `number` from one-hot windows (N, 16, h, w) with `weights` (N,), once the background is set."""
    settings, background = detector.settings, detector.background[:, None, None]
    radius, play, side = settings.radius, settings.play, 2 * settings.radius + 1

    def log_ratios(examples: Tensor) -> Tensor:
        """Few examples say little of one cell, so it leans on those near it, and they on those farther off."""
        seen, shares = torch.tensordot(weights, examples, 1), background
        for reach in (radius, 1, 0):
            near = avg_pool2d(seen, 2 * reach + 1, 1, reach, divisor_override=2 * reach + 1)
            shares = normalize(near + settings.prior_count * shares, 1, -3)
        return (shares / background).log()

    ratios = log_ratios(windows)
    gains = (background * ratios.exp() * ratios).sum(0) * detector.covered(1)[number]
    centres = _choose_parts(gains, detector.covered(0)[number], settings.parts, radius)
    # (N, P, 16, side + 2 play, side + 2 play): all that a part's patch can reach.
    corners, span = centres - radius - play, side + 2 * play
    regions = windows.unfold(2, span, 1).unfold(3, span, 1)[:, :, corners[:, 0], corners[:, 1]].transpose(1, 2)
    patches = regions.unfold(3, side, 1).unfold(4, side, 1)
    each_example, each_part = (torch.arange(n, device=windows.device) for n in regions.shape[:2])
    tried = moves(play, windows.device)
    rows, columns = (centres[:, None] - radius + tried).unbind(2)
    clutter = detector.clutter(windows)[:, 0, rows, columns]
    moved = centres.new_zeros(*regions.shape[:2], 2)
    for iteration in range(ITERATIONS + 1):
        appearances = log_ratios(
            patches[each_example[:, None], each_part, :, moved[..., 0] + play, moved[..., 1] + play]
        )
        if iteration < ITERATIONS:
            scores = conv2d(regions.flatten(1, 2), appearances, groups=settings.parts).flatten(2) - clutter
            moved = tried[(scores - tried.square().sum(1) / (2 * PRIOR_VARIANCE)).argmax(2)]
    means, variances, leans = _spatial_prior(moved.to(weights), weights, settings.k)
    detector.appearances[number] = appearances
    detector.anchors[number] = centres - centres.new_tensor(detector.reach) + means.round().long()
    detector.variances[number], detector.leans[number] = variances, leans


def _choose_parts(gains: Tensor, allowed: Tensor, count: int, radius: int) -> Tensor:
    """The centres (count, 2) of the patches that add most to the gains (h, w) covered, the best first."""
    gains, centres = gains.clone(), []
    for _ in range(count):
        totals = avg_pool2d(gains[None], 2 * radius + 1, 1, radius)[0].where(allowed, -1)
        y, x = divmod(int(totals.argmax()), gains.shape[1])
        gains[y - radius : y + radius + 1, x - radius : x + radius + 1] *= 0.1
        centres.append((y, x))
    return torch.tensor(centres, device=gains.device)


def _spatial_prior(moved: Tensor, weights: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The means (P, 2) of the parts' moves (N, P, 2), and their variances and leans given the k reference parts."""
    means = torch.tensordot(weights, moved, 1) / weights.sum()
    relative = (moved - means) - (moved - means)[:, :1]
    # The prior is worth two examples whose parts move independently in the window.
    prior = PRIOR_VARIANCE * (1 + torch.eye(len(means), device=means.device))[..., None]
    covariances = (torch.einsum("n,npa,nqa->pqa", weights, relative, relative) + 2 * prior) / (weights.sum() + 2)
    variances, leans = covariances.diagonal().T.clone(), torch.zeros_like(means)
    if k == 2:
        leans[1:] = covariances[1, 1:] / covariances[1, 1]
        variances[2:] -= leans[2:] * covariances[1, 2:]
    return means, variances, leans
