"""When a private interface has moved, compiling fails and says so."""

import pytest
import torch
from support import compiled
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import compile_fx

from guarded.compiler import frames, interfaces, signature


def assert_refused(missing, inner="aot_eager"):
    with pytest.raises(BackendCompilerFailed, match=f"guarded cannot find .*{missing}") as caught:
        compiled(lambda x: x.log(), inner)(torch.ones(2))
    assert torch.__version__ in str(caught.value)


def test_this_torch_has_them_all():
    interfaces.require(interfaces.RUNTIME)
    interfaces.require(interfaces.INDUCTOR)
    interfaces.require(interfaces.SCHEDULING)
    frames.require_known_frames()


def test_a_name_that_is_gone(monkeypatch):
    monkeypatch.delattr(compile_fx, "compile_fx_inner")
    assert_refused("compile_fx_inner", "inductor")


def test_a_parameter_that_is_gone(monkeypatch):
    monkeypatch.setattr(compile_fx, "compile_fx", lambda gm, inputs, config_patches: gm)
    assert_refused("'inner_compile'", "inductor")


def test_a_hook_that_is_no_longer_called(monkeypatch):
    monkeypatch.setattr(compile_fx, "compile_fx", lambda gm, _, inner_compile, config_patches: gm)
    assert_refused("the graphs that Inductor compiles", "inductor")


def test_a_call_whose_end_cannot_be_seen(monkeypatch):
    monkeypatch.setattr(frames, "_COMPILED_CALL", None)
    assert_refused("where a compiled call ends")


def test_outputs_without_descriptions(monkeypatch):
    monkeypatch.setattr(signature, "is_from_aot_autograd", lambda gm: False)
    assert_refused("outputs of a graph")


def test_a_forward_whose_autograd_node_cannot_be_found(monkeypatch):
    monkeypatch.setattr(frames, "_AOT", "moved.py")
    with pytest.raises(RuntimeError, match="guarded cannot find which autograd node"):
        compiled(lambda x: x.log())(torch.ones(2, requires_grad=True))
