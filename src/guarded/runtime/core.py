"""The one object that holds the runtime's state. `guarded.reset()` replaces it."""

import collections
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from torch.utils.weak import WeakIdKeyDictionary

from guarded.fault import Fault
from guarded.records.entry import Entry
from guarded.records.history import History
from guarded.records.record import Call, Record, Step
from guarded.runtime.coverage import Census

_Part = TypeVar("_Part")
_MOST_BACKWARDS = 4096


class Owner(Protocol):
    """A protected optimizer. It sends the readings of the entries that it adopts with its step."""

    holdings: Any  # the `ids` of its parameters
    keeper: Any  # is told of models and graphs, to find the state that a skip takes back
    open_step: Any  # can `adopt` an entry, and `notice_cleared_gradients`
    eager_calls: Any  # can `note` the call of a model that has run no graph
    count: Any  # of its steps
    is_in_use: bool

    @property
    def raises(self) -> bool: ...
    def settle(self, wait: bool, polls: bool = False) -> None: ...
    def will_judge(self, record: Record) -> bool: ...
    def lift_futile_claims(self) -> None: ...
    def require_finite(self) -> None: ...
    def nan_behind_an_error(self) -> Fault | None: ...
    def remaining_faults(self) -> Iterator[Fault]: ...
    def forget(self) -> None: ...


class _Thread(threading.local):
    step: Step | None = None
    open: Any = staticmethod(lambda: None)  # gives the outermost call that is under way
    compiled: Call | None = None  # that call, while a compiled one in it gathers its records
    has_run = False  # a guarded graph has run since the last compiled call ended
    evaluated: Record | None = None  # a known graph without gradients, until its call ends
    # Handed from the wrapper around a whole graph to the one inside AOTAutograd, and back.
    arguments: Any = None
    record: Any = None
    outer_backward = -1  # the one that a reentrant checkpoint nests another in


class Runtime:
    def __init__(self, previous: "Runtime | None" = None) -> None:
        # The user's objects that are known. They outlive a reset, and none is kept alive.
        self.owners: Sequence[weakref.ref[Owner]] = previous.owners if previous else []
        self.scalers: weakref.WeakSet[Any] = previous.scalers if previous else weakref.WeakSet()
        self.compiled_models: Any = previous.compiled_models if previous else WeakIdKeyDictionary()
        self.counts: Any = WeakIdKeyDictionary()  # by optimizer; see `steps.py`
        self.counts.update(dict.fromkeys(previous.counts if previous else ()))

        self.thread, self.lock, self.history = _Thread(), threading.RLock(), History()
        self.begun = 0  # steps
        # A recomputation may run on one of autograd's threads, which has no step of its own.
        self.latest = Step(0, threading.get_ident(), [], self.history)
        self.census = Census()
        self.bindings: dict[tuple[Any, ...], Any] = {}

        # An entry passes through these in turn, unless a protected optimizer adopts it.
        self.forwards: list[Entry] = []  # calls that wait for their backward
        self.backwards: dict[int, Any] = {}  # under way, by the engine's number
        # By thread, since an error belongs there: those that wait for their verdicts.
        self.queues: dict[int, collections.deque[Entry]] = collections.defaultdict(
            collections.deque
        )
        self.ended: collections.deque[Any] = collections.deque(maxlen=_MOST_BACKWARDS)
        self.fresh_starts = 0  # how many backward passes have begun with no gradients there
        self.norms: Any = None  # of the gradients in the last backward
        self.wants_stamps = False  # those norms have been asked for

        self._parts: dict[Any, Any] = {}

    def part(self, kind: Callable[[], _Part]) -> _Part:
        """The state of a feature that a healthy step does not use, made when it is first needed."""
        if kind not in self._parts:
            self._parts[kind] = kind()
        return self._parts[kind]  # type: ignore[no-any-return]

    def live_owners(self) -> list[Owner]:
        return [owner for reference in self.owners if (owner := reference()) is not None]


runtime = Runtime()
