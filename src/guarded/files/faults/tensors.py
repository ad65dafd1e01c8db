"""The tensors of a fault file: described in the manifest, their elements stored beside it."""

import math
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from guarded.files.faults import container

DTYPES = {
    name: value
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype) and str(value) == f"torch.{name}" and name[0] != "q"
}


class Unsavable(Exception):
    """Says why only the report of a fault can be saved."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def hollow(dtype: str, shape: list[int]) -> Tensor:
    """Stands for a tensor whose elements are not needed, and takes no memory."""
    return torch.zeros((), dtype=DTYPES[dtype]).expand(shape)


class TensorTable:
    """Numbers tensors by identity, since blame tells parameters apart by it."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []
        self.size = 0
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self._members: dict[object, tuple[str, Tensor]] = {}

    def find(self, tensor: object) -> int | None:
        return self._numbers.get(id(tensor), (None,))[0]

    def mention(self, tensor: Tensor) -> int:
        """The number of a tensor, whose elements are stored only if it is also added."""
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.entries), tensor
            self.entries.append(
                {
                    "dtype": dtype_name(tensor.dtype),
                    "shape": list(tensor.shape),
                    "parameter": isinstance(tensor, nn.Parameter),
                }
            )
        return self._numbers[id(tensor)][0]

    def add(self, tensor: Tensor) -> int:
        plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
        if not plain or tensor.layout is not torch.strided or tensor.is_quantized:
            raise Unsavable(f"an input is a {type(tensor).__name__} with layout {tensor.layout}")
        number = self.mention(tensor)
        # Store the view's own elements, not its storage: a batch may be a view of a whole data set.
        order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        stored = tensor.detach()[once].permute(order)
        key = stored.device, stored.data_ptr(), stored.dtype, stored.shape, stored.stride()
        key = (*key, stored.is_conj(), stored.is_neg())  # type: ignore[assignment]
        if key not in self._members:
            self._members[key] = f"tensors/{len(self._members)}", stored
            self.size += stored.numel() * stored.element_size()
        self.entries[number].update(
            data=self._members[key][0], stored_shape=list(stored.shape), order=order
        )
        return number

    def members(self) -> Iterator[tuple[str, memoryview]]:
        """One at a time, so that the host never holds a second copy of the model."""
        for name, tensor in self._members.values():
            yield name, _bytes_of(tensor.cpu().resolve_conj().resolve_neg().contiguous())


def read_tensor(entry: dict[str, Any], archive: zipfile.ZipFile) -> Tensor:
    if "data" not in entry:
        tensor = hollow(entry["dtype"], entry["shape"])
    else:
        dtype, shape, order = DTYPES[entry["dtype"]], entry["stored_shape"], entry["order"]
        if archive.getinfo(entry["data"]).file_size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{entry['data']} does not have the size of its shape {shape}")
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        container.read_into(archive, entry["data"], _bytes_of(tensor))
        tensor = tensor.permute([order.index(dim) for dim in range(len(order))])
        tensor = tensor.expand(entry["shape"])
    return nn.Parameter(tensor, requires_grad=False) if entry["parameter"] else tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data
