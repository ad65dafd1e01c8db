"""What `guarded run` changes in a process before the script starts, and in those that it starts."""

import atexit
import dataclasses
import functools
import multiprocessing.spawn
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import torch

from guarded import terminating
from guarded.backends import Backend
from guarded.cli.optimizers import Protector
from guarded.cli.remarks import remark
from guarded.cli.summary import Tally
from guarded.compiler import frames
from guarded.optim.settings import Settings
from guarded.options import PREFIX, Options
from guarded.runtime.control import check

_REPLACED = (None, "inductor", "guarded")  # trainers spell the default out


@dataclasses.dataclass(frozen=True)
class Flags:
    options: Options
    protection: Settings | None
    ranks: str | None
    target: str  # the script's path, or the module's name
    words: Sequence[str]  # of the command, up to the script


class Takeover:
    def __init__(self, flags: Flags, is_child: bool = False) -> None:
        self._flags, self._protector = flags, None
        self._has_compiled = self._has_spawned = False
        if flags.protection is not None:
            tally = Tally(flags.options.fault_dir, lambda: self._has_compiled)
            self._protector = Protector(flags.protection, flags.options, flags.ranks, tally)
            self._protector.install()
            terminating.summaries[:] = [functools.partial(self.sum_up, only_after_steps=is_child)]
            terminating.listen()
        self._guard_compiles()
        self._follow_children()

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process unpickles this before it imports the script."""
        return _take_over_a_child, (self._flags,)

    def after_success(self) -> None:
        if self._protector is None and not (self._has_compiled or self._has_spawned):
            remark(
                "nothing was guarded: this process never called torch.compile with the default "
                "backend. Add `model = torch.compile(model)` to the script, or pass --protect"
            )
        if self._protector is not None:
            self._protector.checkpoints.raise_if_given_up()
        check()  # on an accelerator, the last verdicts are still on their way

    def sum_up(self, only_after_steps: bool = False) -> None:
        if self._protector is not None:
            terminating.summaries.clear()
            self._protector.finish()
            tally = self._protector.tally
            if tally.counts or not (only_after_steps or self._has_spawned):
                tally.show()

    def _guard_compiles(self) -> None:
        compile = torch.compile

        @functools.wraps(compile)
        def guarded_compile(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                kwargs = self._guarded(kwargs, frames.calling_module())
            return compile(*args, **kwargs)

        torch.compile = guarded_compile

    def _guarded(self, kwargs: dict[str, Any], caller: str) -> dict[str, Any]:
        backend, options = kwargs.get("backend"), self._flags.options
        self._has_compiled |= isinstance(backend, Backend)
        # torch and guarded compile kernels of their own. Module.compile acts for the script.
        if caller.partition(".")[0] in ("torch", "guarded") and caller != "torch.nn.modules.module":
            return kwargs
        if isinstance(backend, Backend):
            remark("the script sets up guarded itself, and its options replace the flags")
            return kwargs
        if backend not in (*_REPLACED, options.inner):
            name = getattr(backend, "__name__", backend)
            cure = f"; pass --inner {name}" if isinstance(backend, str) else ""
            remark(f"a torch.compile call asks for the backend {name!r}, and is not guarded{cure}")
            return kwargs
        self._has_compiled |= not kwargs.get("disable")
        kwargs = {**kwargs, "backend": Backend(options)}
        if options.inner not in ("inductor", backend):  # Inductor's settings do not apply to it
            ours = {k: v for k, v in (kwargs.get("options") or {}).items() if k.startswith(PREFIX)}
            kwargs.update(mode=None, options=ours or None)
        return kwargs

    def _follow_children(self) -> None:
        """All ranks must be protected or none, since a protected step has an all-reduce."""
        prepare, start = multiprocessing.spawn.get_preparation_data, subprocess.Popen.__init__

        def prepare_child(name: str) -> dict[str, Any]:
            self._has_spawned = True
            return {**prepare(name), "guarded": self}

        @functools.wraps(start)
        def start_child(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
            if isinstance(args, list | tuple) and self._is_the_script(args):
                self._has_spawned = True
                args = [args[0], "-m", "guarded", *self._flags.words, *args[1:]]
            start(process, args, *more, **kwargs)

        multiprocessing.spawn.get_preparation_data = prepare_child
        subprocess.Popen.__init__ = start_child  # type: ignore[assignment, method-assign]

    def _is_the_script(self, command: Sequence[Any]) -> bool:
        """Lightning starts the other ranks by running the script again."""
        if len(command) < 2 or command[0] != sys.executable:
            return False
        target = self._flags.target
        if command[1] == "-m":
            return any(name in (target, f"{target}.__main__") for name in command[2:3])
        return os.path.abspath(os.fsdecode(command[1])) == target


def _take_over_a_child(flags: Flags) -> None:
    takeover = Takeover(flags, is_child=True)
    if flags.protection is not None:
        atexit.register(takeover.sum_up, only_after_steps=True)  # a data loader's worker has none
        atexit.register(check)
