"""Codebook k-means and matching, beside faiss and scikit-learn: `python -m benchmarks.clustering`.

Each k-means starts once from random points, and runs the same number of rounds on all the points.
"""

import faiss
import torch
from sklearn.cluster import KMeans
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.timing import Call, Row, compare, print_table, require
from mvdet.geometry.clustering import kmeans, nearest

ROUNDS = 10


def make_descriptors(count: int, dimensions: int) -> Tensor:
    """Unit vectors near a subspace of 24 dimensions, as real descriptors are."""
    mixed = torch.randn(count, 24) @ torch.randn(24, dimensions)
    return normalize(mixed + torch.randn(count, dimensions), dim=-1)


def kmeans_row(count: int, dimensions: int, k: int, device: str) -> Row:
    points = make_descriptors(count, dimensions)
    array, on_device = points.numpy(), points.to(device)

    def with_faiss() -> object:
        model = faiss.Kmeans(dimensions, k, niter=ROUNDS, min_points_per_centroid=1, max_points_per_centroid=count)
        model.train(array)
        return model.centroids

    def with_sklearn() -> object:
        return KMeans(k, init="random", n_init=1, max_iter=ROUNDS, tol=0, random_state=0).fit(array).cluster_centers_

    def ours() -> Tensor:
        return kmeans(on_device, k, ROUNDS)[0]

    def error(call: Call) -> float:
        return float(nearest(points, torch.as_tensor(call()).cpu())[0].square().mean())

    peers: dict[str, Call] = {"faiss": with_faiss, "scikit-learn": with_sklearn}
    errors = {name: error(call) for name, call in {"mvdet": ours, **peers}.items()}
    require(errors["mvdet"] < 1.01 * min(errors.values()), f"mean squared distances to the centres: {errors}")
    return compare(f"k-means, {count} × {dimensions}, K = {k}", ours, peers, 1, device)


def matching_row(count: int, dimensions: int, k: int, device: str) -> Row:
    queries, words = make_descriptors(count + k, dimensions).split([count, k])
    index, model = faiss.IndexFlatL2(dimensions), NearestNeighbors(n_neighbors=2, algorithm="brute").fit(words.numpy())
    index.add(words.numpy())
    peers: dict[str, Call] = {
        "faiss": lambda: index.search(queries.numpy(), 2)[1],
        "scikit-learn": lambda: model.kneighbors(queries.numpy())[1],
    }
    on_device = queries.to(device), words.to(device)
    indices = nearest(*on_device, 2)[1].cpu()
    for name, call in peers.items():
        same = float((torch.as_tensor(call()) == indices).float().mean())
        require(same > 0.999, f"{same:.1%} of the neighbours are the same as {name}'s")
    name = f"two nearest words, {count} × {dimensions}, K = {k}"
    return compare(name, lambda: nearest(*on_device, 2), peers, 1, device)


def rows(device: str = "cpu") -> list[Row]:

    torch.manual_seed(0)
    with threadpool_limits(torch.get_num_threads()):
        return [
            kmeans_row(5000, 128, 200, device),
            kmeans_row(30000, 128, 2000, device),
            matching_row(1000, 128, 2000, device),
            matching_row(5000, 384, 12000, device),
        ]


if __name__ == "__main__":
    print_table(rows())
