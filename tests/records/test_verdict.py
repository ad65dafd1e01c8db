import math

import pytest
import torch

from guarded.records.verdict import Readings, Verdict
from guarded.testing import held_back


@pytest.mark.parametrize(
    ("readings", "fired"),
    [
        ([], []),
        ([0.0, 1.0], []),
        ([1e308, 1e308], []),
        ([1.0, math.inf, math.nan], [1, 2]),
    ],
)
def test_the_readings_that_fire_are_the_non_finite_ones(readings, fired):
    assert Readings(torch.tensor(readings, dtype=torch.float64)).fired() == fired


def test_a_held_back_verdict_arrives_after_its_ticks():
    with held_back(2) as clock:
        verdict = Verdict(torch.ones(2))
        clock.tick()
        assert not verdict.arrived()
        clock.tick()
        assert verdict.arrived()
        assert verdict.values() == [1.0, 1.0]
        assert clock.waits == 0


def test_reading_a_verdict_early_counts_as_a_wait():
    with held_back(2) as clock:
        assert Readings(torch.ones(2)).fired() == []
    assert clock.waits == 1


def test_the_host_memory_of_a_verdict_is_used_again_only_once_it_has_been_read():
    with held_back(1) as clock:
        first, second = (Verdict(torch.full((3,), value)) for value in (1.0, 2.0))
        clock.tick()
        assert first.values() == [1, 1, 1]
        third = Verdict(torch.full((3,), 3.0))
    assert third._host is first._host
    assert [verdict.values()[0] for verdict in (first, second, third)] == [1, 2, 3]
