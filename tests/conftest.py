import logging

import pytest
import torch

import guarded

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
