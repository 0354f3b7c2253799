import torch
from hypothesis import given
from hypothesis import strategies as st

from mvdet.feature_maps.learned.outlines import VotedOutline
from mvdet.geometry.boxes import box_of_mask


def test_the_outline_lies_where_the_votes_are():
    votes = torch.zeros(12, 12)
    votes[3:6, 1:6] = 0.3
    # The crop is 120 pixels wide, from (40, 10), so a patch is 10.
    mask = torch.from_numpy(VotedOutline(votes, torch.tensor([50.0, 30, 150, 110]), (130, 200))())
    assert (box_of_mask(mask) - torch.tensor([50, 40, 100, 70])).abs().max() <= 1


@given(st.integers(-20, 90), st.integers(-20, 70), st.integers(0, 100), st.integers(0, 100))
def test_the_outline_keeps_within_its_box_and_its_photo(left, top, width, height):
    box = torch.tensor([left, top, left + width, top + height]).float()
    expected = torch.zeros(60, 80, dtype=torch.bool)
    expected[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)] = True
    assert (VotedOutline(torch.ones(16, 16), box, (60, 80))() == expected.numpy()).all()
