"""`guarded run`: a script as Python would run it, but with torch.compile guarded."""

import dataclasses
import functools
import importlib.util
import multiprocessing.spawn
import os
import runpy
import sys
from collections.abc import Sequence
from typing import Any

import torch

from guarded.backends import Backend
from guarded.options import PREFIX, Options
from guarded.runtime.control import check

_REPLACED = (None, "inductor", "guarded")  # trainers spell the default out


@dataclasses.dataclass
class _Takeover:
    options: Options
    used: bool = False  # by this process, or perhaps by one that it spawned
    remarked: set[str] = dataclasses.field(default_factory=set)

    def install(self) -> None:
        compile, prepare = torch.compile, multiprocessing.spawn.get_preparation_data

        @functools.wraps(compile)
        def guarded_compile(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                kwargs = self._guarded(kwargs, sys._getframe(1).f_globals.get("__name__", ""))
            return compile(*args, **kwargs)

        def prepare_child(name: str) -> dict[str, Any]:
            self.used = True
            return {**prepare(name), "guarded": self}

        torch.compile = guarded_compile
        multiprocessing.spawn.get_preparation_data = prepare_child

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process unpickles this before it imports the script."""
        return _take_over, (self.options,)

    def _guarded(self, kwargs: dict[str, Any], caller: str) -> dict[str, Any]:
        # torch and guarded compile kernels of their own. Module.compile acts for the script.
        if caller.partition(".")[0] in ("torch", "guarded") and caller != "torch.nn.modules.module":
            self.used = self.used or isinstance(kwargs.get("backend"), Backend)
            return kwargs
        backend = kwargs.get("backend")
        if backend not in _REPLACED:
            self._remark_on(backend)
            return kwargs
        self.used = self.used or not kwargs.get("disable")
        kwargs = {**kwargs, "backend": Backend(self.options)}
        if self.options.inner != "inductor":  # whose settings then have nothing to apply to
            ours = {k: v for k, v in (kwargs.get("options") or {}).items() if k.startswith(PREFIX)}
            kwargs.update(mode=None, options=ours or None)
        return kwargs

    def _remark_on(self, backend: object) -> None:
        if isinstance(backend, Backend):
            self.used = True
            remark = "the script sets up guarded itself, and its options replace the flags"
        else:
            name = getattr(backend, "__name__", backend)
            remark = f"a torch.compile call asks for the backend {name!r}, and is not guarded"
        if remark not in self.remarked:
            self.remarked.add(remark)
            print(f"guarded: {remark}", file=sys.stderr)


def _take_over(options: Options) -> _Takeover:
    takeover = _Takeover(options)
    takeover.install()
    return takeover


def run(target: str, arguments: Sequence[str], as_module: bool, options: Options) -> int:
    """The script's own exit status, or 1 for an exception or a fault."""
    if as_module:
        sys.path[0] = os.getcwd()
        if importlib.util.find_spec(target.partition(".")[0]) is None:
            raise ValueError(f"no module named {target!r}")
    else:
        os.stat(target)
        target = os.path.abspath(target)
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    sys.argv = [target, *arguments]
    takeover = _take_over(options)
    try:
        _run_to_its_end(target, as_module)
        if not takeover.used:
            print(
                "guarded: nothing was guarded: this process never called torch.compile with the "
                "default backend. Add `model = torch.compile(model)` to the script",
                file=sys.stderr,
            )
        check()  # on an accelerator, the last verdicts are still on their way
    except Exception as error:
        _show(error)
        return 1
    return 0


def _run_to_its_end(target: str, as_module: bool) -> None:
    try:
        if as_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as exit:
        if exit.code not in (0, None):
            raise


def _show(error: Exception) -> None:
    """As Python would, without the frames that started the script."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
