import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mvdet.geometry.clustering import kmeans, nearest


@pytest.mark.parametrize(("queries", "centres", "count"), [(1500, 1003, 1), (1500, 1003, 3), (40, 7, 7), (0, 5, 2)])
@pytest.mark.parametrize("offset", [0, 1000])
def test_nearest_agrees_with_brute_force(queries, centres, count, offset):
    queries, centres = torch.randn(queries, 16) + offset, torch.randn(centres, 16) + offset
    distances, indices = nearest(queries, centres, count)
    table = torch.cdist(queries.double(), centres.double()).float()
    torch.testing.assert_close(distances, table.topk(count, largest=False).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(distances, table.gather(1, indices), atol=1e-4, rtol=0)


@pytest.mark.parametrize("centres", [0, 2])
def test_missing_neighbours_are_infinitely_far(centres):
    distances, _ = nearest(torch.randn(4, 3), torch.randn(centres, 3), 3)
    assert distances[:, :centres].isfinite().all()
    assert distances[:, centres:].isinf().all()


def test_kmeans_separates_two_blobs_and_weights_their_means():
    points = torch.tensor([[0.0], [1], [10], [12]])
    centres, assignment = kmeans(points, 2, weights=torch.tensor([3.0, 1, 1, 1]))
    assert centres[assignment, 0].tolist() == pytest.approx([0.25, 0.25, 11, 11])


def test_more_iterations_lower_the_error():
    points = torch.randn(2000, 4)
    errors = [nearest(points, kmeans(points, 30, steps)[0])[0].square().mean() for steps in (1, 3, 15)]
    assert errors[0] > errors[1] > errors[2]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), max_size=30), st.integers(1, 40))
def test_no_cluster_is_empty_even_with_duplicates_and_zero_weights(rows, k):
    points, weights = torch.tensor(rows).float().view(-1, 2).split(1, 1)
    centres, assignment = kmeans(points, k, 3, weights[:, 0])
    assert assignment.unique().tolist() == list(range(min(k, len(rows))))
    assert len(centres) == min(k, len(rows))
    assert centres.isfinite().all()


def test_only_the_generator_changes_the_result():
    points = torch.randn(200, 3)
    assert torch.equal(kmeans(points, 9)[0], kmeans(points, 9)[0])
    assert not torch.equal(kmeans(points, 9)[0], kmeans(points, 9, generator=torch.Generator().manual_seed(5))[0])


def test_stays_on_the_device_and_never_reads_a_value():
    assert kmeans(torch.empty(900, 8, device="meta"), 600, 2)[0].is_meta


def test_double_precision_finds_the_same_neighbours():
    queries, centres = torch.randn(50, 8), torch.randn(30, 8)
    distances, indices = nearest(queries.double(), centres.double(), 3)
    torch.testing.assert_close((distances.float(), indices), nearest(queries, centres, 3))
