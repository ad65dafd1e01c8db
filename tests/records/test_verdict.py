import math

import pytest
import torch

from guarded.records.verdict import Verdict, held_back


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
    verdict = Verdict(torch.tensor(readings, dtype=torch.float64))
    assert verdict.arrived()
    assert verdict.fired() == fired
    assert verdict.clean == (not fired)


def test_a_held_back_verdict_arrives_after_its_ticks():
    with held_back(2) as clock:
        verdict = Verdict(torch.ones(2))
        clock.tick()
        assert not verdict.arrived()
        assert not verdict.clean
        clock.tick()
        assert verdict.arrived()
        assert verdict.values() == [1.0, 1.0]
        assert clock.waits == 0


def test_reading_a_verdict_early_counts_as_a_wait():
    with held_back(2) as clock:
        assert Verdict(torch.ones(2)).fired() == []
    assert clock.waits == 1
