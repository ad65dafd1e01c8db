"""What is kept alive for replay, and when it is let go."""

import contextlib
import weakref

import pytest
import torch
from support import compiled, fault_of
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.records.allowance import keep
from guarded.records.record import record_of
from guarded.runtime import core, steps
from guarded.testing import held_back

LARGE = 2**17  # elements: more than the least allowance


def root(x):
    return (x + 0).sqrt()  # autograd saves the result, not the input


def activation(value=1.0, size=LARGE):
    x = torch.full((size,), value, requires_grad=True) * 1
    return x, StorageWeakRef(x.untyped_storage())


def test_with_replay_off_no_input_is_held():
    x, storage = activation()
    result = compiled(root, replay_bytes=0)(x)
    del x
    assert storage.expired()
    assert result.requires_grad


@pytest.mark.parametrize(("limit", "exact"), [(4 * LARGE, False), (8 * LARGE, True)])
def test_a_limit_covers_inputs_and_tangents(limit, exact):
    function = compiled(root, replay_bytes=limit)
    fault = fault_of(lambda: function(activation(0.0)[0]).backward(torch.ones(LARGE)))
    assert (fault.op, fault.exact) == ("sqrt", exact)


def test_held_back_verdicts_stay_within_the_limit_and_give_it_back():
    function, account = (
        compiled(root, replay_bytes=10 * LARGE),
        core.runtime.history.accounts[10 * LARGE],
    )
    with held_back(1000):
        for _ in range(5):
            function(activation()[0]).sum().backward()
            assert 0 < sum(account.values()) <= 10 * LARGE
        guarded.check()
    assert sum(account.values()) == 0


def test_a_caught_fault_gives_its_memory_back():
    function, errors = compiled(root, replay_bytes=9 * LARGE), []
    for _ in range(3):
        with pytest.raises(guarded.NonFiniteError) as caught:
            function(activation(0.0)[0]).sum().backward()
        errors.append(caught.value)
    assert [error.fault.exact for error in errors] == [True] * 3


@pytest.mark.parametrize("late", [False, True])
def test_a_large_input_is_let_go_when_its_backward_has_run(late):
    function = compiled(root)
    function(activation()[0])
    with held_back(1000) if late else contextlib.nullcontext():
        x, storage = activation()
        result = function(x)
        del x
        result.sum().backward()
        assert storage.expired()


def test_a_checkpoint_still_frees_the_activations_inside_it():
    function, storages = compiled(root), []

    def two_blocks(x):
        between = function(x)
        storages.append(StorageWeakRef(between.untyped_storage()))
        return function(between)

    result = checkpoint(two_blocks, activation()[0], use_reentrant=False)
    assert storages[0].expired()
    result.sum().backward()


def test_a_checkpointed_block_with_a_large_input_is_blamed_exactly():
    function = compiled(root)
    result = checkpoint(function, activation(0.0)[0], use_reentrant=False)
    fault = fault_of(lambda: result.sum().backward())
    assert (fault.phase, fault.op, fault.exact) == ("backward", "sqrt", True)


def test_an_input_that_inductor_saves_in_another_layout_is_not_held_twice():
    convolution = torch.nn.Conv2d(8, 8, 3, bias=False)

    def loss(x):
        return convolution(x).abs().sqrt().sum() + x.view(-1).sum()

    x = torch.zeros(4, 8, 16, 16, requires_grad=True) * 1
    storage, result = StorageWeakRef(x.untyped_storage()), compiled(loss, "inductor")(x)
    held_by_autograd = any(
        StorageWeakRef(saved.untyped_storage()) == storage for saved in result.grad_fn.saved_tensors
    )
    del x
    assert storage.expired() != held_by_autograd
    fault = fault_of(result.backward)
    assert (fault.op, fault.exact) == ("sqrt", True)


def test_inputs_that_cuda_graphs_would_overwrite_are_copied():
    x, _ = activation(size=4)
    result = compiled(root)(x)
    program = record_of(result.grad_fn).program
    program.recycles_outputs = True
    given = torch.ones(4)
    kept, alive = keep(program, [given], steps.current())[0], weakref.ref(given)
    given.zero_()
    del given
    assert alive() is None
    assert torch.equal(kept.inputs[0], torch.ones(4))


def test_a_small_input_is_kept_where_its_gradient_has_no_room():
    def widened(x):
        return x.sqrt().sum(), x.sum(1, keepdim=True) * torch.ones(2**17)

    x = torch.tensor([[1.0, 1.0], [1.0, -1.0]], requires_grad=True)
    with guarded.testing.held_back(2):
        fault = fault_of(lambda: sum(v.square().sum() for v in compiled(widened)(x)).backward())
    assert (fault.op, fault.exact) == ("sqrt", True)
