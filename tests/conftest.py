import contextlib
import logging
import os
import sys

import pretend_cuda
import pytest
import torch
import torch.distributed as dist

import guarded
from guarded.testing import held_back

# Any handler on this logger turns torch's structured tracing on, and pytest would add one.
logging.getLogger("torch.__trace").addHandler = lambda handler: None


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    guarded.reset()
    torch.manual_seed(0)
    yield
    guarded.reset()
    os.environ.pop("ACCELERATE_DYNAMO_BACKEND", None)  # TrainingArguments may set it
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=["at_once", "late"])
def delivery(request):
    """Runs a test twice: as on the CPU, and with no verdict arriving until it is waited for."""
    with held_back(1000) if request.param == "late" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def pretend():
    """A pretend CUDA device, whose events are reached two calls of `tick()` late."""
    with pretend_cuda.machine() as gpu:
        yield gpu


@pytest.fixture
def two_ranks():
    """This process as the first of two, whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()
