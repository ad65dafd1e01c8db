"""Take buffers back when a step is skipped, as the running statistics of BatchNorm."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from guarded.compiler import dispatch, engine, private
from guarded.optim.selecting import Copy, bits_of
from guarded.passes.readings import stored
from guarded.records.verdict import LAZY_DEVICES

_NAMES = ("running_mean", "running_var", "num_batches_tracked")

_keepers: "weakref.WeakSet[Buffers]" = weakref.WeakSet()


@dataclasses.dataclass
class _Assigned:
    """A buffer to which a forward may assign a new tensor, as it does for a moving average."""

    buffers: dict[str, Any]
    name: str
    last: Any  # as the last step left it
    replaced_at: int = -1

    def mend(self, skip: Tensor | None, step: int) -> None:
        """Only bad elements go back, since the user may have assigned it, or it may be a cache."""
        old, new = self.last, self.buffers.get(self.name)
        is_renewed_often, self.last, self.replaced_at = self.replaced_at == step - 1, new, step
        if skip is None or type(old) is not Tensor or type(new) is not Tensor:
            return
        kinds = {(b.shape, b.dtype, b.device, b.layout) for b in (old, new)}
        fits = kinds == {(new.shape, new.dtype, skip.device, torch.strided)}
        if fits and new.is_contiguous() and not new.is_inference():
            # An Inf in one that is assigned once may be a mask.
            is_bad = ~new.isfinite() if is_renewed_often else new.isnan()
            new.data.copy_(torch.where(is_bad & (skip.reshape(()) != 0), old, new))


class Buffers:
    """Copies of the buffers that this step changes, each from just before its first change.

    A guarded graph says which it is about to update, and a hook speaks for the normalisation layers
    of `model`. Where neither runs, as under another compiler, those are copied after each step.
    """

    def __init__(self, model: nn.Module | None) -> None:
        modules = [] if model is None else list(model.modules())
        self.layers = [m for m in modules if private.buffers_of(m).get("running_mean") is not None]
        self.others = [
            _Assigned(buffers, name, buffer)
            for buffers in map(private.buffers_of, modules)
            for name, buffer in buffers.items()
            if type(buffer) is Tensor and buffer.is_floating_point() and name not in _NAMES
        ]
        self.taken: list[Copy] = []
        self._saved: set[int] = set()
        self._layers_saved, self._steps = False, 0
        self._spare: Copy | None = None  # of the layers, from the end of the last step
        self._copies: dict[tuple[int, ...], tuple[list[Tensor], Copy]] = {}  # by addresses
        self._used: set[tuple[int, ...]] = set()
        if self.layers:
            _keepers.add(self)
        for layer in self.layers:
            if _before_forward not in private.forward_pre_hooks_of(layer).values():
                layer.register_forward_pre_hook(_before_forward)
            if _after_load not in private.load_hooks_of(layer).values():
                layer.register_load_state_dict_post_hook(_after_load)
        self._save_spare()

    def save(self, buffers: Sequence[Tensor]) -> None:
        if self.layers and not self._layers_saved:
            self._layers_saved, buffers = True, [*self._of_layers(), *buffers]
        fresh = {id(buffer): buffer for buffer in buffers if id(buffer) not in self._saved}
        if fresh:
            self._saved.update(fresh)
            self.taken.append(self._copy_of(list(fresh.values())))

    def end_step(self, skip: Tensor | None) -> None:
        """`skip` is None if the step is known to have been taken."""
        if skip is not None:
            # No forward has changed a layer that was frozen after the spare copy was made.
            frozen = [] if self._layers_saved else self._of_layers(training=False)
            as_they_are = Copy([_unversioned(b) for b in frozen if id(b) in self._in_spare])
            for before in self._copies_to_restore():
                before.put_back_if(skip)
            as_they_are.put_back_if(skip)
        self._steps += 1
        for other in self.others:
            if other.buffers.get(other.name) is not other.last:
                other.mend(skip, self._steps)
        needs_spare = not self._layers_saved
        self._copies = {key: self._copies[key] for key in self._used}
        self.taken, self._saved, self._used, self._layers_saved = [], set(), set(), False
        self._spare = None
        if needs_spare:
            self._save_spare()

    def take_over(self, earlier: "Buffers") -> None:
        """The model has grown, maybe in the middle of a step."""
        self.taken, self._saved = earlier._copies_to_restore(), earlier._saved

    def _copies_to_restore(self) -> list[Copy]:
        return self.taken if self._layers_saved or not self._spare else [self._spare, *self.taken]

    def after_load(self, layer: nn.Module) -> None:
        if any(known is layer for known in self.layers):
            self.taken, self._saved, self._layers_saved = [], set(), False
            self._save_spare()

    def _save_spare(self) -> None:
        buffers = self._of_layers()
        self._spare = self._copy_of(buffers) if buffers else None
        self._in_spare = set(map(id, buffers))

    def _of_layers(self, training: bool = True) -> list[Tensor]:
        found = (
            private.buffers_of(m).get(name)
            for m in self.layers
            if m.training == training
            for name in _NAMES
        )
        return [b for b in found if not (b is None or b.is_meta or nn.parameter.is_lazy(b))]

    def _copy_of(self, buffers: list[Tensor]) -> Copy:
        key = tuple(map(id, buffers))
        if buffers[0].device.type in ("cpu", "cuda", "xpu"):
            plain = (b if type(b) is Tensor else stored(b) for b in buffers)
            key += tuple(map(Tensor.data_ptr, plain))
        self._used.add(key)
        if key in self._copies:
            self._copies[key][1].refresh()
        else:
            with torch.inference_mode(False):
                self._copies[key] = buffers, Copy(list(map(_unversioned, buffers)))
        return self._copies[key][1]


def _unversioned(buffer: Tensor) -> Tensor:
    """A backward that is still to come has saved it, and would refuse to run after a write."""
    bits = bits_of(buffer)
    return bits if buffer.device.type in LAZY_DEVICES else bits.data


def _before_forward(layer, args: tuple[Tensor]) -> None:  # type: ignore[no-untyped-def]
    """A plain function that tracers see through, so the model can still be scripted and pickled."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript leaves out only this form)
        if not torch.compiler.is_compiling():
            _save_layers(layer)


@torch.jit.unused
def _save_layers(layer: Any) -> None:
    trains = torch.is_grad_enabled() or engine.in_function_forward()
    if layer.training and trains and not dispatch.is_tracing():
        for keeper in _keepers:
            if not keeper._layers_saved and any(known is layer for known in keeper.layers):
                keeper.save([])


def _after_load(layer: nn.Module, _: Any) -> None:
    for keeper in _keepers:
        keeper.after_load(layer)
