"""Fit the view templates to the middle object of each harvested close-up."""

import torch

from mvdet.detectors.dense.harvest import LEVELS, Harvest
from mvdet.detectors.dense.targets import Targets
from mvdet.feature_maps.learned.templates import ViewTemplates, object_cells
from mvdet.features.base import cell_centres
from mvdet.geometry.boxes import box_size

FEWEST_EXAMPLES = 100


def fit_templates(templates: ViewTemplates, harvest: Harvest) -> None:
    count, rows, columns = harvest.descriptors.shape[:3]
    device = harvest.descriptors.device
    targets, centres = Targets.unpack(harvest.targets), cell_centres(rows, columns, device)
    frame = torch.tensor([columns, rows], device=device)
    centrality = (-4 * (centres / frame - 0.5).norm(dim=-1)).exp()
    middle = torch.arange(count, device=device), (targets.presence * targets.counted * centrality).argmax(1)
    reach, views, centre = targets.reach[middle], targets.views[middle], centres[middle[1]]
    boxes = torch.cat([centre - reach[:, :2], centre + reach[:, 2:]], -1)
    in_frame = (boxes[:, :2] > 0.1).all(1) & (boxes[:, 2:] < frame - 0.1).all(1)
    usable = ((targets.presence * targets.counted)[middle] > 0.5) & in_frame & (box_size(boxes) / frame > 0.5).any(1)
    # The patches of one object are those that vote for its box.
    voted = torch.cat([centres - targets.reach[..., :2], centres + targets.reach[..., 2:]], -1)
    presence = (((voted - boxes[:, None]).abs().amax(-1) < 0.1) * targets.presence).view(count, rows, columns, 1)
    for label in range(len(templates.means)):
        chosen = (usable & (targets.label[middle] == label)).nonzero()[:, 0]
        if len(chosen) < FEWEST_EXAMPLES:
            continue
        cells = [
            object_cells(harvest.descriptors[some] / LEVELS, boxes[some, None])[:, 0] for some in chosen.split(128)
        ]
        templates.fit(label, torch.cat(cells), object_cells(presence[chosen], boxes[chosen, None])[:, 0], views[chosen])
