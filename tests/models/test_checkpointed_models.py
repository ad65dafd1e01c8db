"""Checkpointing and LoRA change neither the module nor the line of a fault."""

import functools

import pytest
import torch
from architectures import ARCHITECTURES, Trap, assert_blames, plant, with_trap
from support import compiled, fault_of
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import guarded

pytestmark = pytest.mark.filterwarnings("ignore")

SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
WAYS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
}
QUICK = {("llama", "not reentrant"), ("bert", "reentrant")}
TIMM = {  # the arguments that shrink it, and where the fault goes
    "vit_tiny_patch16_224": ({"img_size": 32, "embed_dim": 24, "depth": 2}, "blocks.1.mlp"),
    "convnext_atto": ({"depths": (1, 1, 1, 1), "dims": (8,) * 4}, "stages.1.blocks.0.mlp"),
    "resnet10t": ({"channels": (8,) * 4, "stem_width": 8}, "layer2.0.conv1"),
    "test_efficientnet": ({}, "blocks.3.0.conv_dw"),
    "mixer_s32_224": ({"img_size": 32, "mlp_ratio": (0.01, 0.01)}, "blocks.1.mlp_tokens"),
    "swin_tiny_patch4_window7_224": (
        {"img_size": 32, "window_size": 2, "embed_dim": 12, "depths": (2, 1), "num_heads": (1, 2)},
        "layers.0.blocks.1.attn",
    ),
}


def assert_quiet_and_right(model, step, trap, module):
    """Layers that torch.compile leaves to eager code give the phase `outside`."""
    for _ in range(2):
        step()
    guarded.check()
    for phase, gain in (("backward", 0), ("forward", -1)):  # the second spoils BatchNorm
        trap.gain.fill_(gain)
        model.zero_grad()
        assert_blames(fault_of(step), f"{phase} outside", module)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=() if (name, way) in QUICK else pytest.mark.slow)
        for name in ARCHITECTURES
        if name != "resnet"  # it has no checkpointing
        for way in WAYS
    ],
)
def test_transformers(name, way):
    model, trap, module = with_trap(architecture := ARCHITECTURES[name])
    model.gradient_checkpointing_enable(WAYS[way])
    call = compiled(model)
    assert_quiet_and_right(
        model, lambda: call(**architecture.batch()).loss.backward(), trap, module
    )


@pytest.mark.parametrize(
    "way",
    ["reentrant", *(pytest.param(way, marks=pytest.mark.slow) for way in (None, "selective"))],
)
def test_lora(way):
    peft = pytest.importorskip("peft")
    model, trap, module = with_trap(architecture := ARCHITECTURES["llama"])
    if way is not None:
        model.gradient_checkpointing_enable(WAYS[way])
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    call, module = compiled(model), f"base_model.model.{module}"
    assert_quiet_and_right(
        model, lambda: call(**architecture.batch()).loss.backward(), trap, module
    )


def test_an_idle_optimizer_of_another_model_hides_no_fault():
    other = torch.nn.Linear(2, 2)
    other(torch.ones(2)).sum().backward()
    idle = guarded.protect(torch.optim.SGD(other.parameters()), on_fault="raise")
    test_lora("reentrant")
    assert idle.last_fault is None


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", TIMM)
def test_timm(name, checkpointed):
    sizes, site = TIMM[name]
    model, trap = pytest.importorskip("timm").create_model(name, num_classes=3, **sizes), Trap()
    model.set_grad_checkpointing(checkpointed)
    module, call = plant(model, site, trap), compiled(model)

    def step():
        scores = call(torch.randn(2, 3, 32, 32))
        torch.nn.functional.cross_entropy(scores, torch.tensor([0, 2])).backward()

    assert_quiet_and_right(model, step, trap, module)
