"""A model with a batch, at three sizes, and one step of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from benchmarks import models
from benchmarks.job import Job
from guarded.cli.bench import built_by


def _own_loss(output: Any) -> Tensor:
    loss = getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TypeError("the model does not return its loss; give (model, inputs, loss_function)")
    return loss


@dataclasses.dataclass
class Workload:
    """A model in training mode takes a forward and a backward; any other, an inference."""

    model: nn.Module
    inputs: Any  # a tensor, a tuple of arguments or a dict of keyword arguments
    loss: Callable[[Any], Tensor] = _own_loss

    def on(self, device: str) -> "Workload":
        inputs = dict(self.inputs) if isinstance(self.inputs, Mapping) else self.inputs
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)
        return Workload(self.model.to(device), inputs, self.loss)

    def stepper(self, call: Callable[..., Any], job: Job) -> Callable[[], Any]:
        """One step through `call`, the model or a compiled form of it, without an optimizer."""
        args, kwargs = ((), self.inputs) if isinstance(self.inputs, dict) else (self.inputs, {})
        args = (args,) if isinstance(args, Tensor) else args
        parameters = list(self.model.parameters())
        precision: Any = contextlib.nullcontext()
        if job.device == "cuda":
            precision = torch.autocast("cuda", torch.bfloat16)

        def train() -> Tensor:
            for parameter in parameters:
                parameter.grad = None
            if job.mode:
                torch.compiler.cudagraph_mark_step_begin()
            with precision:
                loss = self.loss(call(*args, **kwargs))
            loss.backward()
            return loss

        def infer() -> Any:
            if job.mode:
                torch.compiler.cudagraph_mark_step_begin()
            with torch.no_grad(), precision:
                return call(*args, **kwargs)

        return train if self.model.training else infer

    def blocks(self) -> nn.ModuleList:
        lists = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        if not lists:
            raise ValueError("the model has no nn.ModuleList of blocks to compile one by one")
        return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))

    @contextlib.contextmanager
    def poisoned(self) -> Iterator[None]:
        """With NaN in a parameter. Afterwards it and all buffers are as they were."""
        parameters = list(self.model.parameters())
        victim = next((p for p in parameters if p.grad is not None), parameters[0])
        saved = [(tensor.data, tensor.data.clone()) for tensor in (victim, *self.model.buffers())]
        victim.data.fill_(torch.nan)
        try:
            yield
        finally:
            for tensor, value in saved:
                tensor.copy_(value)


def gpt(layers: int, width: int, batch: int, length: int, words: int) -> Workload:
    tokens, targets = (torch.randint(words, (batch, length)) for _ in range(2))
    return Workload(models.GPT(layers, width, length, words), (tokens, targets))


def inference(layers: int, width: int, batch: int, length: int, words: int) -> Workload:
    trained = gpt(layers, width, batch, length, words)
    return Workload(trained.model.eval(), trained.inputs[:1])


def distilgpt2(layers: int, width: int, batch: int, length: int, words: int) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=layers, n_embd=width, n_head=max(1, width // 64), vocab_size=words, use_cache=False
    )
    model = GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"  # otherwise it logs a warning, which breaks the graph
    tokens = torch.randint(words, (batch, length))
    return Workload(model, {"input_ids": tokens, "labels": tokens.clone()})


def llama(layers: int, width: int, batch: int, length: int, words: int) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_attention_heads=max(1, width // 64),
        vocab_size=words,
        use_cache=False,
    )
    tokens = torch.randint(words, (batch, length))
    return Workload(
        LlamaForCausalLM(config).train(), {"input_ids": tokens, "labels": tokens.clone()}
    )


def resnet(stages: int, width: int, batch: int, pixels: int) -> Workload:
    model = models.ResNet(stages, width, classes=1000).to(memory_format=torch.channels_last)
    images = torch.randn(batch, pixels, pixels, 3).permute(0, 3, 1, 2)
    return Workload(model, (images, torch.randint(1000, (batch,))))


def recommender(tables: int, rows: int, width: int, batch: int) -> Workload:
    ids, clicks = torch.randint(rows, (tables, batch, 8)), torch.rand(batch).round()
    return Workload(
        models.Recommender(tables, rows, width, features=16), (torch.randn(batch, 16), ids, clicks)
    )


def pointwise(layers: int, width: int, batch: int) -> Workload:
    return Workload(models.Stack(models.Gate, layers, width), torch.randn(batch, width))


def mlp(layers: int, width: int, batch: int) -> Workload:
    return Workload(models.Stack(models.Dense, layers, width), torch.randn(batch, width))


SIZES = ("tiny", "cpu", "cuda")

# The builder, and its arguments at each size.
WORKLOADS: dict[str, tuple[Any, ...]] = {
    "gpt": (gpt, (2, 16, 2, 8, 32), (4, 256, 8, 128, 1024), (4, 1024, 16, 1024, 8192)),
    "distilgpt2": (
        distilgpt2,
        (1, 16, 2, 8, 50257),
        (6, 768, 2, 128, 50257),
        (6, 768, 16, 512, 50257),
    ),
    "llama": (llama, (1, 16, 2, 8, 32), (4, 256, 8, 128, 1024), (4, 2048, 8, 1024, 32_000)),
    "resnet": (resnet, (2, 4, 2, 16), (4, 64, 16, 96), (4, 64, 256, 224)),
    "recommender": (recommender, (2, 50, 4, 8), (7, 50_000, 32, 4096), (7, 200_000, 64, 49_152)),
    "pointwise": (pointwise, (1, 8, 4), (3, 1024, 1024), (3, 4096, 16_384)),
    "mlp": (mlp, (2, 8, 4), (3, 32, 8), (3, 32, 8)),
    "inference": (inference, (2, 16, 2, 8, 32), (4, 256, 8, 128, 1024), (4, 1024, 32, 1024, 8192)),
}


def load(job: Job) -> Workload:
    torch.manual_seed(0)
    if job.workload in WORKLOADS:
        build, *sizes = WORKLOADS[job.workload]
        return build(*sizes[SIZES.index(job.size)]).on(job.device)
    model, inputs, loss = built_by(job.workload)
    return Workload(model, inputs, loss or _own_loss).on(job.device)
