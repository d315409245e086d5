import pytest

from robustness import soak
from robustness.soak_traffic import SoakFailure
from robustness.stored import HYBRID, ONE_RANK, TWO_RANKS


def test_a_short_soak():
    counts = soak.soak(ONE_RANK, seconds=2, seed=1, num_requests=48)
    assert all(counts[way] for way in ("whole", "streamed", "cancelled", "dropped"))


@pytest.mark.slow
def test_a_soak_of_two_ranks_with_windows_and_a_draft_engine():
    assert soak.soak(TWO_RANKS, seconds=90, seed=2, draft_engine=ONE_RANK)["drafted tokens"]


@pytest.mark.slow
def test_a_soak_of_a_hybrid():
    assert soak.soak(HYBRID, seconds=10, seed=3, num_requests=100)["blocks fetched from tiers"]


def test_memory_may_grow_at_first_but_not_later():
    assert "100.0 MB to 100.0 MB" in soak.check_memory([60e6, 90e6] + [100e6] * 6)
    with pytest.raises(SoakFailure, match="resident memory"):
        soak.check_memory([100e6 + 1e6 * round for round in range(8)])
