"""Nearest neighbours and k-means, in chunks, so that memory does not grow with points × centres."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d, pad


@torch.no_grad()
def nearest(queries: Tensor, centres: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
    """Euclidean distances (N, count) and indices (N, count) of the centres (K, D) nearest to queries (N, D).

    The nearest comes first. Past the K-th, the distance is infinite and the index is 0.
    """
    distances = queries.new_full((len(queries), count), torch.inf)
    indices = torch.zeros_like(distances, dtype=torch.long)
    found = min(count, len(centres))
    if found == 0:
        return distances, indices
    # |q - c|² = |q|² - 2 (q, 1) · (c, -|c|² / 2). That cancels badly far from the origin, so move the origin first.
    origin = centres.mean(0)
    columns, step = _as_centres(centres, origin), _chunk_size(centres)
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        rows, lengths = _as_queries(queries[part], origin)
        products, indices[part, :found] = _largest_products(rows, columns, found)
        distances[part, :found] = (lengths - 2 * products).clamp(min=0).sqrt()
    return distances, indices


def _as_queries(points: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """(q, 1) as (N, D + 1), and |q|² (N, 1), where q is a point (N, D) less the origin."""
    rows = pad(points, (0, 1), value=1)
    return rows, torch.linalg.vector_norm(rows[:, :-1].sub_(origin), dim=-1, keepdim=True).square()


def _as_centres(points: Tensor, origin: Tensor) -> Tensor:
    """(c, -|c|² / 2) as (K, D + 1)."""
    rows, lengths = _as_queries(points, origin)
    rows[:, -1:] = lengths / -2
    return rows


def _chunk_size(centres: Tensor) -> int:
    """So many queries have a table that fits the CPU's cache, or that keeps a GPU busy."""
    return 64 * max(1, min(64, (1 << 15) // len(centres)) if centres.is_cpu else (1 << 20) // len(centres))


def _largest_products(queries: Tensor, centres: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`(queries @ centres.T).topk(count)`."""
    if not (queries.is_cpu and queries.dtype == torch.float32):
        return (queries @ centres.T).topk(count)
    # As a convolution the product runs in oneDNN, which unlike MKL uses the widest vectors on every make of CPU, and
    # pooling is the one arg max that torch vectorises. The dilation changes nothing but makes torch pick oneDNN.
    table = conv2d(centres[None, :, None].permute(0, 3, 1, 2), queries[..., None, None], dilation=2)
    products, indices = [], []
    for left in reversed(range(count)):
        product, index = max_pool2d(table, (len(centres), 1), return_indices=True)
        if left:
            table.scatter_(2, index, -torch.inf)
        products.append(product.flatten())
        indices.append(index.flatten())
    return torch.stack(products, -1), torch.stack(indices, -1)


@torch.no_grad()
def kmeans(
    points: Tensor,
    k: int,
    iterations: int = 15,
    weights: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Lloyd's k-means of points (N, D) with weights (N,): centres (min(k, N), D) and the assignment (N,).

    No cluster is empty, and each centre is the weighted mean of its members. The start is a draw of points by
    weight; without a generator it is always the same draw.
    """
    k = min(k, len(points))
    if k == 0:
        return points[:0], torch.zeros(len(points), dtype=torch.long, device=points.device)
    if weights is None:
        weights = torch.ones_like(points[:, 0])
    # A cluster of weightless points still needs a mean.
    weights = (weights / weights.amax().clamp(min=1e-30)).clamp(min=1e-12).to(points.dtype)
    generator = generator or torch.Generator().manual_seed(0)
    waits = torch.empty(len(points), device=generator.device).exponential_(generator=generator).to(points.device)
    centres = points[(waits / weights).topk(k, largest=False).indices]
    origin = points.mean(0)
    (rows, lengths), weighted = _as_queries(points, origin), points * weights[:, None]
    for _ in range(max(1, iterations)):
        columns = _as_centres(centres, origin)
        found = [_largest_products(chunk, columns, 1) for chunk in rows.split(_chunk_size(centres))]
        products, indices = map(torch.cat, zip(*found, strict=True))
        assignment = _fill_empty(indices[:, 0], (lengths - 2 * products)[:, 0].clamp(min=0) * weights, k)
        mass, members = weights.new_zeros(k).index_add_(0, assignment, weights), assignment[:, None].expand_as(points)
        centres = torch.zeros_like(centres).scatter_add_(0, members, weighted) / mass[:, None]
    return centres, assignment


def _fill_empty(assignment: Tensor, costs: Tensor, k: int) -> Tensor:
    """The assignment (N,) with the costliest points moved into the empty clusters, one each."""
    count = len(assignment)
    order = torch.arange(count, device=assignment.device)
    # Each cluster keeps its first member, so that filling one never empties another.
    first = assignment.new_full((k,), count).scatter_reduce_(0, assignment, order, "amin")
    if assignment.is_cpu and first.max() < count:  # a GPU would have to wait for the answer
        return assignment
    movers = costs.where(first[assignment] != order, -1).topk(k).indices
    empty, clusters = (first == count).sort(descending=True, stable=True)
    return assignment.scatter(0, movers, clusters.where(empty, assignment[movers]))
