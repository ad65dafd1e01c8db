import warnings

import numpy as np
import pytest
import torch

import guarded
from guarded.optim.scalars import loggable


@pytest.mark.parametrize(
    "value",
    [2.0, 2, np.float32(2), np.array([2.0]), [2.0], [torch.tensor([2.0])]]
    + [torch.full(shape, 2.0) for shape in [(), (1,), (1, 1)]],
)
def test_one_element_becomes_zero_dim(value):
    scalar = guarded.as_scalar(value)
    assert scalar.shape == ()
    assert scalar == 2


def test_gradient_flows_through():
    x = torch.ones(1, 1, requires_grad=True)
    guarded.as_scalar(3 * x).backward()
    assert x.grad == 3


def test_large_python_number_stays_finite():
    assert guarded.as_scalar(1e300).item() == 1e300


@pytest.mark.parametrize("entry", [guarded.as_scalar, guarded.probe_loss])
@pytest.mark.parametrize(
    ("value", "error", "named"),
    [
        (torch.zeros(32768), ValueError, r"\[32768\]"),
        (torch.zeros(0), ValueError, r"\[0\]"),
        ([1.0, 2.0], ValueError, "list of 2"),
        ("1", TypeError, "str"),
        (None, TypeError, "NoneType"),
    ],
)
def test_anything_else_is_named(entry, value, error, named):
    with pytest.raises(error, match=named):
        entry(value)


def test_logging_path_warns_once_and_goes_on():
    warned = set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [loggable("norm", torch.zeros(3, 2), warned) for _ in range(3)]
    assert results == [None] * 3
    assert ["[3, 2]" in str(warning.message) for warning in caught] == [True]
    assert loggable("norm", torch.ones(1), warned).shape == ()
