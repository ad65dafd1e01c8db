import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from guarded.optim import sharing

CPU = torch.device("cpu")


@pytest.mark.parametrize("reduce", [torch.sum, torch.amax])
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.sets(st.tuples(st.integers(0, 2), st.integers(0, 9999)), min_size=1), st.integers(0, 9900)
)
def test_the_strongest_claim_of_10000_ranks_survives(reduce, claims, crowd):
    claims |= {(min(claims)[0], crowd + offset) for offset in range(70)}
    sent = torch.stack([sharing._ticket_table(r, 10_000, CPU)[claim] for claim, r in claims])
    strongest = max(claims)[0]
    ranks = [rank for claim, rank in claims if claim == strongest]
    expected = strongest, min(ranks) if strongest == 2 else max(ranks)
    assert sent.shape[1] == 60
    assert sharing.winner(reduce(sent, 0).tolist(), 10_000) == expected
