import functools

import pytest
from rewound import Run

from guarded.testing import held_back


@pytest.fixture
def clock():
    with held_back(2) as clock:
        yield clock


@pytest.fixture
def late(clock):
    """Makes a run whose verdicts are two steps late."""
    return functools.partial(Run, clock.tick)
