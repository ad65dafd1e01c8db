"""Real architectures at tiny sizes, their padded batches, and a fault to plant in them."""

import dataclasses
import functools

import pytest
import torch
from support import source_of

transformers = pytest.importorskip("transformers")

WORDS, PAD = 40, 0
TOKENS = {"vocab_size": WORDS, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2}
LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = {**LAYER, "intermediate_size": 24}
DECODER = {**TOKENS, **ENCODER, "num_key_value_heads": 1}


def text(pad_left=False):
    mask = torch.tensor([[1] * 6, [1] * 3 + [0] * 3])
    mask = mask.flip(1) if pad_left else mask
    tokens = torch.randint(3, WORDS, mask.shape) * mask
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


prompts = functools.partial(text, pad_left=True)  # so that some rows of attention are all masked


def images():
    pixels = torch.randn(2, 3, 16, 16)
    pixels[1, :, 8:] = 0
    return {"pixel_values": pixels, "labels": torch.tensor([0, 1])}


def speech():
    mask = torch.tensor([[1] * 12, [1] * 7 + [0] * 5])
    features = torch.randn(2, 4, 12) * mask[:, None]
    return {"input_features": features, "attention_mask": mask, "labels": text()["labels"]}


def captions():
    words = text()
    del words["labels"]
    return {**words, "pixel_values": images()["pixel_values"], "return_loss": True}


@dataclasses.dataclass
class Architecture:
    model_class: str
    config: dict
    batch: object
    site: str  # the module whose output gets the fault
    generates: bool = False

    def build(self):
        torch.manual_seed(0)
        model_class = getattr(transformers, self.model_class)
        model = model_class(model_class.config_class(**self.config))
        if model.loss_type is None:
            model.loss_type = "ForCausalLM"  # it would warn once, and so break only the first graph
        return model.train()


ARCHITECTURES = {
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        {**TOKENS, **LAYER, "attn_implementation": "eager"},
        prompts,
        "transformer.h.0.mlp",
        generates=True,
    ),
    "llama": Architecture(
        "LlamaForCausalLM", DECODER, prompts, "model.layers.0.mlp", generates=True
    ),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        {**DECODER, "num_local_experts": 3, "sliding_window": 4},
        prompts,
        "model.layers.0.post_attention_layernorm",
        generates=True,
    ),
    "mamba": Architecture(
        "MambaForCausalLM",
        {**TOKENS, "hidden_size": 8, "state_size": 2, "num_hidden_layers": 1},
        prompts,
        "backbone.layers.0.norm",
        generates=True,
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        {**TOKENS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": PAD},
        text,
        "decoder.block.0.layer.2.DenseReluDense",
        generates=True,
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        {**TOKENS, "d_model": 16, "num_mel_bins": 4, "max_source_positions": 6}
        | {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
        | {
            f"{half}_{key}": value
            for half in ("encoder", "decoder")
            for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
        },
        speech,
        "model.decoder.layers.0.fc1",
        generates=True,
    ),
    "bert": Architecture(
        "BertForMaskedLM", {**TOKENS, **ENCODER}, text, "bert.encoder.layer.0.intermediate"
    ),
    "vit": Architecture(
        "ViTForImageClassification",
        {**ENCODER, "image_size": 16, "patch_size": 8},
        images,
        "vit.embeddings.patch_embeddings",
    ),
    "resnet": Architecture(
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"},
        images,
        "resnet.encoder.stages.1.layers.0.shortcut",
    ),
    "clip": Architecture(
        "CLIPModel",
        {
            "text_config": {**TOKENS, **ENCODER},
            "vision_config": {**ENCODER, "image_size": 16, "patch_size": 8},
            "projection_dim": 8,
        },
        captions,
        "text_model.encoder.layers.0.mlp",
    ),
}


class Trap(torch.nn.Module):
    """Harmless at a gain of 1. At -1 its forward makes a NaN; at 0 only its backward does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        square = self.gain * (1 + x * x)
        root = torch.sqrt(square)
        return x * root


def with_trap(architecture):
    """The model, the trap in it, and the trap's name. One compile serves all gains."""
    model, trap = architecture.build(), Trap()
    return model, trap, plant(model, architecture.site, trap)


def plant(model, name, trap):
    site = model.get_submodule(name)
    site.trap = trap
    site.register_forward_hook(lambda module, _, output: module.trap(output))
    return f"{name}.trap"


def assert_blames(fault, phases, module):
    assert (fault.op, fault.module) == ("sqrt", module), fault
    assert fault.phase in phases.split()
    assert source_of(fault) == "root = torch.sqrt(square)"
    assert fault.exact, fault
