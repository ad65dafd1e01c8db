import contextlib

import pytest

from guarded.testing import held_back


@pytest.fixture(params=["at_once", "late"])
def delivery(request):
    """Runs a test twice: as on the CPU, and with no verdict arriving until it is waited for."""
    with held_back(1000) if request.param == "late" else contextlib.nullcontext():
        yield request.param
