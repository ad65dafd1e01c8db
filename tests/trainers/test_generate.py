"""`generate()` of an encoder-decoder model in float16, set up as docs/symptoms.md says."""

import pytest
import torch
import transformers
from support import compiled, fault_of, source_of

import guarded


def bart():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {
        f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()
    }
    config = transformers.BartConfig(vocab_size=16, d_model=8, max_position_embeddings=8, **sizes)
    return transformers.BartForConditionalGeneration(config).half().eval()


@pytest.mark.parametrize(
    ("half", "samples"), [("decoder", False), pytest.param("encoder", True, marks=pytest.mark.slow)]
)
def test_an_overflow_is_named_and_the_next_call_works(half, samples):
    def generate(model):
        torch.manual_seed(0)
        return model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, do_sample=samples)

    model = bart()
    guarded.register(model)
    model.forward = compiled(model.forward)
    model.get_encoder().forward = compiled(model.get_encoder().forward)
    layer = model.get_submodule(f"model.{half}.layers.0")
    layer.fc1.bias.data.fill_(300)
    layer.fc2.weight.data.fill_(300)  # 16 * 300 * 300 is far past 65,504
    if half == "encoder":  # which clamps an Inf, but not Inf - Inf
        layer.fc2.weight.data[0] = -300
    fault = fault_of(lambda: generate(model))
    assert (fault.kind, fault.module) == ("inf", f"model.{half}.layers.0.fc2"), fault
    assert source_of(fault) == "hidden_states = self.fc2(hidden_states)", fault
    assert "float16" in str(fault)

    model.load_state_dict(bart().state_dict())
    assert torch.equal(generate(model), generate(bart()))
