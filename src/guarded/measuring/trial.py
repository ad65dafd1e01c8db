"""A copy of the user's model and inputs, and one step of it."""

import contextlib
import copy
import dataclasses
import functools
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from guarded.blame.eager.restoring import Journal
from guarded.compiler import frames
from guarded.compiler.private import is_compiled_wrapper, pytree, version_of
from guarded.records.outputs import tensors_in

Loss = Callable[[Any], Tensor]


@dataclasses.dataclass(frozen=True)
class Trial:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Loss | None
    overwrites_inputs: bool = False

    @property
    def trains(self) -> bool:
        learns = any(tensor.requires_grad for tensor in self._tensors())
        return self.model.training and torch.is_grad_enabled() and learns

    @property
    def device(self) -> torch.device:
        devices = {t.device for t in (*self._tensors(), *self.model.buffers()) if not t.is_cpu}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            found = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"benchmark times a model on the CPU or one CUDA GPU, not on {found}")
        return devices.pop() if devices else torch.device("cpu")

    @contextlib.contextmanager
    def left_as_it_is(self) -> Iterator[None]:
        """Restores the original, which a closure such as the loss can reach even from a copy."""
        with Journal() as journal:
            journal.callback(random.setstate, random.getstate())
            journal.callback(np.random.set_state, np.random.get_state())
            for module in self.model.modules():
                journal.note_object(module)
            for buffer in filter(_can_be_written, self.model.buffers()):
                journal.note_tensor(buffer)
            for weight in self.model.parameters():
                journal.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            yield

    def overwrites(self) -> bool:
        """Whether a step changes its inputs. Wrong inputs fail here, with torch's own error."""
        given = [t for t in tensors_in([self.args, self.kwargs]) if not t.is_inference()]
        versions = list(map(version_of, given))
        self.stepper(self.model)()
        return versions != list(map(version_of, given))

    def copied(self) -> "Trial":
        model = frames.uncompiled(self.model)
        for name, module in model.named_modules():
            is_replaced = isinstance(vars(module).get("forward"), types.FunctionType)
            if is_replaced and not is_compiled_wrapper(module):  # that one wraps its copy
                raise ValueError(
                    f"the forward of {name or 'the model'} has been replaced by a function, which "
                    "would lead a copy back to your weights; call benchmark before you compile"
                )
        # deepcopy refuses a tensor with an autograd history, such as weight_norm leaves behind.
        stored = [value for module in model.modules() for value in vars(module).values()]
        made: dict[int, Any] = {
            id(tensor): tensor.detach().clone().requires_grad_()
            for tensor in pytree.tree_leaves([stored, self.args, self.kwargs])
            if isinstance(tensor, Tensor) and not tensor.is_leaf
        }
        try:
            return copy.deepcopy(dataclasses.replace(self, model=model), made)
        except (TypeError, RuntimeError) as error:
            error.args = (f"benchmark works on a copy, and copy.deepcopy failed: {error}",)
            raise

    def stepper(self, call: Callable[..., Any]) -> Callable[[], Any]:
        """A forward through `call`, a compiled form of the model, and in training a backward."""
        leaves, loss = self._tensors(), self.loss or _own_loss

        def forward() -> Any:
            given = self.args, self.kwargs
            if self.overwrites_inputs:
                given = pytree.tree_map_only(Tensor, Tensor.clone, given)
            return call(*given[0], **given[1])

        def train() -> None:
            for leaf in leaves:
                leaf.grad = None
            torch.compiler.cudagraph_mark_step_begin()
            loss(forward()).backward()

        def infer() -> None:
            torch.compiler.cudagraph_mark_step_begin()
            with torch.no_grad():
                forward()

        return train if self.trains else infer

    def _tensors(self) -> list[Tensor]:
        return [*self.model.parameters(), *tensors_in([*self.args, *self.kwargs.values()])]


def _can_be_written(buffer: Tensor) -> bool:
    is_dense = not nn.parameter.is_lazy(buffer) and buffer.layout is torch.strided
    return is_dense and 0 not in buffer.stride()


def _own_loss(output: Any) -> Tensor:
    """The model's loss if it returns one, or else the sum of the means of its results."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    results = [t for t in tensors_in([output if own is None else own]) if t.requires_grad]
    if not results:
        raise ValueError("no result of the model requires grad; pass loss=, or call model.eval()")
    if results[0].dim() == 0:
        return results[0]
    return functools.reduce(torch.add, (result.mean().real for result in results))
