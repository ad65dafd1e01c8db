"""`guarded.detect_anomaly`: what is switched on inside it, and off again afterwards."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, TypeVar, cast

import torch

from guarded.blame.tracing.apart import compilation_off
from guarded.compiler import dispatch, engine, frames
from guarded.fault import Fault, NonFiniteError
from guarded.frontends.anomaly.session import Session
from guarded.options import Options
from guarded.runtime import crashes, pending

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NO_CRASHES = (NonFiniteError, StopIteration)  # the second ends a decorated generator
_HELD_A_NAN = "the step before this error held a NaN: "


class detect_anomaly:
    """Give exact blame, forward and backward, for eager code and for compiled models.

    A context manager and a decorator, for debugging: it reads the result of every operator, and
    compiled models run eagerly inside it. What counts as a fault is as for the backend, and so are
    the options. The result of a decorated function is judged like that of a model.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> try:
    ...     with guarded.detect_anomaly():
    ...         weight.sqrt().sum().backward()
    ... except guarded.NonFiniteError as error:
    ...     print(error.fault.kind, error.fault.phase, error.fault.op)
    inf backward sqrt
    """

    def __init__(
        self,
        *function: object,
        on_fault: str | Callable[[Fault], object] = "raise",
        ignore: str | Sequence[str] = (),
        loss_scaling: bool | None = None,
        uninitialised: str | None = None,
        fault_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if function:
            raise TypeError(
                "detect_anomaly takes options by keyword; as a decorator, write "
                "@guarded.detect_anomaly()"
            )
        self._options = Options().updated(
            {
                "on_fault": on_fault,
                "ignore": ignore,
                "loss_scaling": loss_scaling,
                "uninitialised": uninitialised,
                "fault_dir": fault_dir,
            }
        )

    def __enter__(self) -> None:
        frames.require_known_frames()
        if torch.compiler.is_compiling() or dispatch.in_compiled_call():
            raise RuntimeError("put guarded.detect_anomaly() around a compiled call, not inside it")
        with contextlib.ExitStack() as stack:
            session = _thread.session or stack.enter_context(_session(self._options))
            stack.callback(session.use, session.options)
            session.use(self._options)
            _thread.scopes = (*_thread.scopes, stack.pop_all())

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert _thread.session is not None
        stack, _thread.scopes = _thread.scopes[-1], _thread.scopes[:-1]
        with stack:
            is_other = isinstance(error, Exception) and not isinstance(error, _NO_CRASHES)
            if error is not None and is_other and not _thread.scopes:
                crashes.attach(error, _thread.session.describe_latest_nan(), _HELD_A_NAN)
        if engine.in_backward():
            return  # not a safe point
        try:
            with dispatch.unobserved():
                pending.safe_point(threading.get_ident(), wait=True)
        except NonFiniteError as ours:
            if error is None:
                raise
            crashes.attach(error, ours.fault)

    def __call__(self, function: _Function) -> _Function:
        if not callable(function) or inspect.isclass(function):
            raise TypeError(f"detect_anomaly decorates functions, not {function!r}")
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("detect_anomaly cannot decorate a coroutine; use `with` inside it")
        if inspect.isgeneratorfunction(function):
            return cast(_Function, dispatch.context_decorator(lambda: self, function))

        @functools.wraps(
            function, updated=() if isinstance(function, torch.nn.Module) else ["__dict__"]
        )
        def detecting(*args: Any, **kwargs: Any) -> Any:
            with self:
                assert _thread.session is not None
                return _thread.session.run(function, args, kwargs)

        return cast(_Function, detecting)


class _OpenSessions(threading.local):
    session: Session | None = None
    scopes: tuple[contextlib.ExitStack, ...] = ()


_thread = _OpenSessions()


@contextlib.contextmanager
def _session(options: Options) -> Iterator[Session]:
    session = Session(options)
    hook = torch.nn.modules.module.register_module_forward_hook
    try:
        with compilation_off(), hook(session.after_module), session:
            _thread.session = session
            yield session
    finally:
        _thread.session = None
        session.close()
