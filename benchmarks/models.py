"""The models of the benchmark. Given targets, each returns its loss."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // 64)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, length: int, words: int) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    """With four stages of width 64, this is ResNet-10."""

    def __init__(self, stages: int, width: int, classes: int) -> None:
        super().__init__()
        widths = [width, *(width << stage for stage in range(stages))]
        self.stem = nn.Sequential(_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.ModuleList(itertools.starmap(Residual, itertools.pairwise(widths)))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x.mean((2, 3))), labels)


class Recommender(nn.Module):
    """In the shape of DLRM. Nearly all its parameters are in tables with dense gradients."""

    def __init__(self, tables: int, rows: int, width: int, features: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(tables))
        self.bottom = nn.Sequential(
            nn.Linear(features, 8 * width), nn.ReLU(), nn.Linear(8 * width, width)
        )
        self.top = nn.Sequential(
            nn.Linear(width + (tables + 1) ** 2, 8 * width), nn.ReLU(), nn.Linear(8 * width, 1)
        )

    def forward(self, features: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
        dense = self.bottom(features).float()
        bags = [table(ids[index]).mean(1) for index, table in enumerate(self.tables)]
        vectors = torch.stack([dense, *bags], dim=1)
        pairs = (vectors @ vectors.mT).flatten(1).float() / dense.size(1)
        logits = self.top(torch.cat([dense, pairs], dim=1))
        return F.binary_cross_entropy_with_logits(logits.squeeze(1), clicks)


class Gate(nn.Module):
    """No matrix product to hide behind, and many operators that can make a NaN."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * self.scale + self.shift
        gated = torch.sigmoid(y) * torch.log1p(torch.exp(y)) / torch.sqrt(1 + y * y)
        return x + gated.to(x.dtype)


class Dense(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.tanh(self.linear(x))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


class Stack(nn.Module):
    def __init__(self, layer: type[Gate | Dense], layers: int, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(layer(width) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            x = x.bfloat16()  # autocast would leave pointwise operators in float32
        for block in self.blocks:
            x = block(x)
        return x.float().square().mean()
