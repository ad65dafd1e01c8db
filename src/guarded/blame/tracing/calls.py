"""An outermost forward: the names of what it is given, and the buffers that it spoils."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from guarded.blame import marks, names
from guarded.blame.tracing.events import Event, Label, Scene
from guarded.blame.tracing.ledger import Ledger
from guarded.blame.tracing.tracer import Tracer
from guarded.blame.tracing.variables import user_place
from guarded.compiler import frames
from guarded.compiler.dispatch import Callers, dense_parts
from guarded.compiler.private import pytree


class ModuleNames:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._names = WeakIdKeyDictionary()

    def of(self, module: nn.Module) -> str | None:
        return self._names.get(frames.uncompiled(module))  # type: ignore[no-any-return]

    def of_parameter(self, parameter: Tensor) -> str | None:
        """By where it is now: FSDP puts other tensors in a module while that runs."""
        for module, prefix in list(self._names.items()):
            for name, candidate in module.named_parameters(prefix, recurse=False):
                if candidate is parameter:
                    return name  # type: ignore[no-any-return]
        return None

    def learn(self, root: nn.Module) -> None:
        """Name all that `root` holds: under its own name, if it is part of a known model."""
        root = frames.uncompiled(root)
        for model in reversed(names.models()) if root not in self._names else ():
            self._learn(model, "")
        self._learn(root, self.of(root) or "")

    def _learn(self, root: nn.Module, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            self._names[module] = names.plain(name)
        for named, learned in ((root.named_buffers, False), (root.named_parameters, True)):
            for name, value in named(prefix=prefix):
                for dense in _dense(value):
                    self._ledger.label(dense, Label("parameter", names.plain(name), learned))


def label_arguments(ledger: Ledger, target: Any, args: Any, kwargs: Any) -> None:
    if isinstance(target, nn.Module):
        target = frames.uncompiled(target).forward
    try:
        given = dict(inspect.signature(target).bind_partial(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # a builtin, or a call that a hook will change
        given = {"args": args, **kwargs}
    for name, argument in given.items():
        for path, value in pytree.tree_flatten_with_path(argument)[0]:
            is_data = isinstance(value, Tensor) and value.grad_fn is None
            for dense in _dense(value) if is_data else ():
                known = ledger.label_of(dense)
                if known is None or known.phase == "input":
                    ledger.label(dense, Label("input", name + pytree.keystr(path)))


class Buffers:
    """The buffers of a model as they were before a forward."""

    def __init__(self, root: nn.Module) -> None:
        self.root = frames.uncompiled(root)
        self._before = {name: (value, marks.codes_of(value)) for name, value in self._current()}

    def spoilt(self) -> Iterator[tuple[str, Tensor]]:
        """Those with an element that has become non-finite. A new buffer may be a mask."""
        for name, value in self._current():
            codes = marks.codes_of(value)
            if codes is None:
                continue
            old, before = self._before.get(name, (None, None))
            same = old is not None and old.untyped_storage() is value.untyped_storage()
            if before is None or before.shape != codes.shape:
                before = torch.zeros_like(codes)
            if ((codes > before) & (codes >= (marks.INF if same else marks.NAN))).any():
                yield name, value

    def _current(self) -> Iterator[tuple[str, Tensor]]:
        for name, value in self.root.named_buffers():
            for dense in _dense(value)[:1]:
                yield names.plain(name), dense


def _dense(value: Any) -> list[Tensor]:
    return [] if nn.parameter.is_lazy(value) else dense_parts(value)


class ModelTracer(Tracer):
    """For code that runs as the user wrote it, so that the stack tells the line and the module."""

    def __init__(self) -> None:
        super().__init__()
        self.names = ModuleNames(self.ledger)

    def scene(self, callers: Callers) -> Scene:
        for frame in callers.modules():
            module = frames.uncompiled(frames.module_of(frame))
            if (name := self.names.of(module)) is not None:
                return Scene(user_place(callers), name, type(module).__name__)
        return Scene(user_place(callers))

    def revise(self, event: Event, kind: str) -> None:
        event.in_forward = event.scene.module is not None
