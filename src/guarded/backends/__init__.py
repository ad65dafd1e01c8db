"""The backend that torch.compile calls."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from guarded.backends.compiled_autograd import around_backward, warn
from guarded.backends.guard import Guard
from guarded.backends.running import around_graph
from guarded.compiler import compiled_autograd, frames, inner, interfaces
from guarded.compiler.signature import graph_break_of, read_arguments, read_held
from guarded.fault import Fault
from guarded.options import Compiler, Level, Options, name_of, split_options
from guarded.passes.graphs import require_graph_module
from guarded.passes.uninitialised import fill_uninitialised
from guarded.runtime.invocations import current_autocast


@dataclasses.dataclass(unsafe_hash=True)
class Backend:
    """Equal options make equal backends, so blocks compiled one by one share a graph."""

    options: Options

    def __post_init__(self) -> None:
        self.__name__ = "guarded"

    def __call__(
        self,
        gm: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        require_graph_module(gm, "the guarded backend")
        interfaces.require(interfaces.RUNTIME)
        frames.require_known_frames()
        changes, theirs = split_options(options or {})
        ours = self.options.updated(changes)
        settings = None
        # As torch.compile would call it.
        passed = {key: value for key, value in (("mode", mode), ("options", theirs)) if value}
        if ours.inner == "inductor":
            settings = inner.inductor_settings(mode, theirs)
        elif ours.inner == "aot_eager" and passed:
            raise ValueError(f"{mode or next(iter(theirs))!r} is for Inductor, not for aot_eager")
        if any(isinstance(value, list | tuple | dict) for value in example_inputs):
            if not compiled_autograd.is_running():
                raise TypeError("the guarded backend needs a graph that takes no containers")
            warn()
            if settings is None:
                return around_backward(_find(ours.inner)(gm, list(example_inputs), **passed))
            return around_backward(inner.compile_unguarded(gm, example_inputs, settings))
        if ours.uninitialised is not None:
            for module in gm.modules():
                if isinstance(module, GraphModule):
                    fill_uninitialised(module, ours.uninitialised)
        _warn_of_eager_checkpoints()
        state, held = read_held(gm)
        arguments = [*read_arguments(gm, example_inputs), *state]
        guard = Guard(
            ours,
            arguments,
            graph_break_of(gm),
            frames.resumed_at(),
            frames.traced_modules(),
            current_autocast(),
            torch.is_grad_enabled(),
        )
        if settings is not None:
            compiled = inner.compile_with_inductor(gm, example_inputs, guard, settings)
        elif ours.inner_is_foreign:
            interfaces.require(inner.FOREIGN)
            from guarded.compiler.foreign import compile_with

            function, name = _find(ours.inner), name_of(ours.inner)
            compiled = compile_with(function, name, gm, example_inputs, guard, passed)
        else:
            compiled = inner.compile_with_aot_eager(gm, example_inputs, guard)
        return around_graph(compiled, held)

    def reset(self) -> None:
        """Called by torch.compiler.reset."""
        inner.reset_cuda_graphs()
        if self.options.inner_is_foreign:
            getattr(_find(self.options.inner), "reset", lambda: None)()


def _find(name: str | Compiler) -> Compiler:
    function = inner.find(name)
    if isinstance(function, Backend) or function is backend:
        raise ValueError("inner names the compiler that runs inside guarded, not guarded itself")
    return function


checkpoints_are_compiled = False  # a trainer has seen to that


def _warn_of_eager_checkpoints() -> None:
    if not checkpoints_are_compiled and frames.has_left_out_a_checkpoint():
        warnings.warn(
            "guarded: torch.compile could not trace a gradient checkpoint, so the layers inside it "
            "are not probed unless you compile the function that is checkpointed, as "
            "GuardedTrainer does. TORCH_LOGS=graph_breaks shows the cause",
            RuntimeWarning,
            stacklevel=1,
        )


default = Backend(Options())  # the entry point


def backend(
    *misplaced: NoReturn,
    level: Level = "standard",
    on_fault: str | Callable[[Fault], object] | None = None,
    inner: str | Compiler = "inductor",
    replay_bytes: int | None = None,
    loss_scaling: bool | None = None,
    ignore: str | Sequence[str] = (),
    dump_dir: str | os.PathLike[str] | None = None,
    fault_dir: str | os.PathLike[str] | None = None,
    max_fault_files: int = Options.max_fault_files,
    max_fault_bytes: int = Options.max_fault_bytes,
    uninitialised: str | None = None,
    rerun: bool | None = None,
    **unknown: Any,
) -> Backend:
    """The backend with options, for `torch.compile(model, backend=...)`.

    Args:
        level: how many probes: "ends", "standard" or "ops". All find the same faults; more
            probes narrow the blame where there is no replay.
        on_fault: "raise", "warn", or a callable that takes the `Fault`. By default a fault is
            raised, or only logged while a protected optimizer lives.
        inner: the compiler: the name or the callable of any torch.compile backend.
        replay_bytes: the most memory kept alive for replay; 0 turns replay off.
        loss_scaling: whether a scaler handles overflowing gradients. By default one is assumed
            for a step in float16 if a `GradScaler` or DeepSpeed is in use.
        ignore: patterns of module names. Faults born in or under these are not reported.
        dump_dir: a folder to write each probed graph to.
        fault_dir: a folder to save faults in, for `guarded replay`.
        max_fault_files: the most faults to save there.
        max_fault_bytes: the most bytes that one of them may take.
        uninitialised: "nan" or "zero", to fill what `torch.empty` returns.
        rerun: after a fault in eager code, run that call of the model again to find the line.
            By default only for a fault that is being raised; True always, and False never.

    >>> log = torch.compile(torch.log, backend=guarded.backend(inner="aot_eager"))
    >>> try:
    ...     log(-torch.ones(2))
    ... except guarded.NonFiniteError as error:
    ...     print(error.fault.kind, error.fault.op)
    nan log
    """
    given = dict(locals())
    del given["misplaced"], given["unknown"]
    if misplaced:
        raise TypeError(
            "guarded.backend takes options by keyword and returns the backend: "
            "write backend=guarded.backend(), with the parentheses"
        )
    options = Options().updated({**given, **unknown})
    if options.inner_is_foreign:
        _find(options.inner)
    return Backend(options)
