"""Real architectures at the sizes of a GPU, for `lowering.py`. Their memory is never touched.

Each gives a function of no arguments, inside the context that it is to be traced in.
"""

import contextlib
import functools

import torch
import transformers
from torch import nn

WORDS = 50304


def _empty(model_class, **config):
    with torch.device("meta"):
        model = model_class(model_class.config_class(**config))
    model.to_empty(device="cpu")
    model.tie_weights()
    model.loss_type = model.loss_type or "ForCausalLM"  # its warning would break the graph
    return model.train()


def _varying(tensor, *dims):
    for dim in dims:
        torch._dynamo.mark_dynamic(tensor, dim)
    return tensor


@contextlib.contextmanager
def language_model(name, dtype=torch.bfloat16, weights=torch.float32, dynamic=(), **config):
    model = _empty(getattr(transformers, name), vocab_size=WORDS, use_cache=False, **config)
    model.to(weights)
    tokens = _varying(torch.zeros(8, 512 if "Bert" in name else 1024, dtype=torch.long), *dynamic)
    with torch.autocast("cpu", dtype):
        yield lambda: model(input_ids=tokens, labels=tokens).loss


def gpt2(layers=4, **how):
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    return language_model("GPT2LMHeadModel", n_layer=layers, **dropout, **how)


_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}


@contextlib.contextmanager
def llama_block(weights=torch.float32, dynamic=(), trains=True):
    model = _empty(transformers.LlamaModel, vocab_size=8, num_hidden_layers=1, **_LLAMA)
    block = model.layers[0].to(weights)
    x = _varying(torch.empty(2, 2048, 2048, dtype=weights, requires_grad=True), *dynamic)
    angles = [
        _varying(torch.empty(1, 2048, 128, dtype=weights), *dynamic[1:]) for _ in ("cos", "sin")
    ]
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(trains):
        yield lambda: block(x, position_embeddings=angles)


@contextlib.contextmanager
def classifier(name, dynamic=(), **config):
    model = _empty(getattr(transformers, name), num_labels=1000, **config)
    model.to(memory_format=torch.channels_last)
    images = _varying(torch.empty(64, 3, 224, 224, memory_format=torch.channels_last), *dynamic)
    labels = _varying(torch.zeros(64, dtype=torch.long), *dynamic)
    with torch.autocast("cpu", torch.bfloat16):
        yield lambda: model(pixel_values=images, labels=labels).loss


def resnet(depth=1, **how):
    stages = {"depths": [depth] * 2, "hidden_sizes": [256, 512]}
    return classifier("ResNetForImageClassification", **stages, **how)


@contextlib.contextmanager
def long_batch():
    """Even one number for each token is a large tensor, and its probe must not split the norm."""
    model = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256))
    x = torch.empty(256, 512, 256)
    yield lambda: model(x.sin()).exp().log1p().mean()


_ENCODER = {"num_hidden_layers": 2, "attention_probs_dropout_prob": 0.0}

MODELS = {
    "gpt2": gpt2,
    "gpt2-float16": functools.partial(gpt2, dtype=torch.float16),
    "gpt2-dynamic": functools.partial(gpt2, dynamic=(0, 1)),
    "gpt2-40-layers": functools.partial(gpt2, layers=40),
    "llama-block": llama_block,
    "llama-block-bfloat16": functools.partial(llama_block, torch.bfloat16),
    "llama-block-dynamic": functools.partial(llama_block, torch.bfloat16, dynamic=(0, 1)),
    "llama-block-inference": functools.partial(llama_block, torch.bfloat16, trains=False),
    "llama": functools.partial(
        language_model, "LlamaForCausalLM", weights=torch.bfloat16, num_hidden_layers=2, **_LLAMA
    ),
    "bert": functools.partial(language_model, "BertForMaskedLM", **_ENCODER),
    "vit": functools.partial(classifier, "ViTForImageClassification", **_ENCODER),
    "resnet": resnet,
    "resnet-dynamic": functools.partial(resnet, dynamic=(0,)),
    "resnet-20-blocks": functools.partial(resnet, depth=10),
    "long-batch": long_batch,
}


class Mixed(nn.Module):
    """A probe of each kind: short, fused, bare and split, on a buffer, and of one number."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(160, 512), nn.Linear(512, 136, bias=False)
        self.batch_norm, self.norm = nn.BatchNorm1d(4), nn.RMSNorm(136)
        self.gain, self.three = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(3))

    def forward(self, x):
        hidden = self.first(x).abs().add(1).log() + self.batch_norm(x[:, :4]).mean(1, keepdim=True)
        return (self.norm(self.second(hidden)) * self.gain).square().mean() + self.three.sum()


@contextlib.contextmanager
def mixed(dtype=torch.float32, dynamic=(), options=()):
    model = Mixed().to(dtype)
    x = _varying(torch.empty(136, 160, dtype=dtype, requires_grad=True), *dynamic)
    with torch._inductor.config.patch(dict.fromkeys(options, True)):
        yield lambda: model(x)


# Small enough for Triton's interpreter.
SMALL_MODELS = {
    "mixed": mixed,
    "mixed-dynamic": functools.partial(mixed, dynamic=(0,)),
    "mixed-block-pointers": functools.partial(mixed, options=["triton.use_block_ptr"]),
    "mixed-float64": functools.partial(mixed, torch.float64),
}
