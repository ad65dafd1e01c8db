"""Trace a model's own code: name its modules, its state and what it is called with."""

from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from guarded.blame import names
from guarded.blame.places import user_place
from guarded.blame.tracing.events import Event, Label, Scene
from guarded.blame.tracing.logbook import Logbook
from guarded.blame.tracing.tracer import Tracer
from guarded.compiler import frames
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.frames import Callers
from guarded.compiler.private import pytree


class ModelTracer(Tracer):
    """For code that runs as the user wrote it, so that the stack tells the line and the module."""

    def __init__(self) -> None:
        super().__init__()
        self.names = KnownModules(self.logbook)

    def scene(self, callers: Callers) -> Scene:
        for frame in callers.modules():
            module = frames.uncompiled(frames.module_of(frame))
            if (name := self.names.of(module)) is not None:
                return Scene(user_place(callers), name, type(module).__name__)
        return Scene(user_place(callers))

    def revise(self, event: Event, kind: str) -> None:
        event.in_forward = event.scene.module is not None


class KnownModules:
    """The names of the modules that a tracer has met, which it needs for each operator."""

    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        self._names = WeakIdKeyDictionary()

    def of(self, module: nn.Module) -> str | None:
        return self._names.get(frames.uncompiled(module))  # type: ignore[no-any-return]

    def models(self) -> list[nn.Module]:
        return [module for module, name in self._names.items() if not name]

    def learn(self, root: nn.Module) -> None:
        """Name all that `root` holds: under its own name, if it is part of a known model."""
        root = frames.uncompiled(root)
        for model in reversed(names.models()) if root not in self._names else ():
            self._learn(model, "")
        self._learn(root, self.of(root) or "")

    def _learn(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            self._names[module] = names.plain(path)
            attributes = [pair for pair in vars(module).items() if isinstance(pair[1], Tensor)]
            buffers, weights = module.named_buffers("", False), module.named_parameters("", False)
            for name, value in (*attributes, *buffers, *weights):
                full_name = names.plain(f"{path}.{name}".lstrip("."))
                label = Label("parameter", full_name, isinstance(value, nn.Parameter))
                for dense in readable_parts(value) if value.grad_fn is None else ():
                    self._logbook.label(dense, label)


def label_arguments(logbook: Logbook, target: Any, args: Any, kwargs: Any) -> None:
    for name, argument in names.of_arguments(target, args, kwargs).items():
        for path, value in pytree.tree_flatten_with_path(argument)[0]:
            is_data = isinstance(value, Tensor) and value.grad_fn is None
            for dense in readable_parts(value) if is_data else ():
                known = logbook.label_of(dense)
                if known is None or known.phase == "input":
                    logbook.label(dense, Label("input", name + pytree.keystr(path)))


def readable_parts(value: Tensor) -> list[Tensor]:
    """The state of a lazy module has no elements before its first call."""
    return [] if nn.parameter.is_lazy(value) else dense_parts(value)
