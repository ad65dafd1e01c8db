"""A pretend accelerator, under which the code that is written for a GPU runs on a CPU.

    with pretend_cuda.machine() as gpu:  # or the fixture `pretend`
        model = nn.Linear(4, 1).cuda()
        ...
        gpu.tick()  # an event is reached `lag` ticks after it was recorded
        assert gpu.waits == []

A tensor's numbers stay on the CPU, and a tag on its storage says where it claims to be. Operators
run at once, while the machine keeps the order that a device would promise. It notes each wait of
the host, and raises `Refused` for what a device would refuse or get wrong:

- an operator on tensors of two devices;
- a read that nothing orders after the write, from another stream or from the host;
- in a capture, a wait or a copy from pageable memory; in a replay, memory that has been freed;
- on "mps", float64 and a copy from the host that does not block.

The kernels are the CPU's. Compilers see CPU tensors, and Inductor's kernels pass unseen, so compile
with `inner="aot_eager"`. A backward runs on the stream of its caller, and one thread is watched.
"""

import contextlib
import dataclasses
import functools
import sys
import weakref
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch._guards import CompileContext, TracingContext
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

import guarded
from guarded.compiler import dispatch
from guarded.compiler.frames import never_traced
from guarded.records.program import Program
from guarded.runtime import capture, core

aten = torch.ops.aten
CPU = torch.device("cpu")

_TAG = "pretend_memory"
_REAL = torch._C.TensorBase
_READ_BY_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TAKE_NO_HOST_SCALAR = ("cat", "stack", "_fused", "_amp", "index_add", "index_copy")


class Refused(RuntimeError):
    """A real device would raise here, or give a wrong result."""


@dataclasses.dataclass(eq=False)
class Memory:
    """The tag on a storage. Pageable memory has none."""

    device: torch.device
    home: "Stream | None" = None  # to whose pool it goes back when it is freed
    graph: "Graph | None" = None  # whose pool holds it
    written: "tuple[Stream, int] | None" = None
    # The last read of each other stream, with its place in the code.
    borrowed: dict = dataclasses.field(default_factory=dict)
    announced: set = dataclasses.field(default_factory=set)  # by `record_stream`


class Machine:
    def __init__(self, kind, lag):
        self.kind, self.lag, self.now = kind, lag, 0
        self.waits = []  # each time that the host waited: why, and where
        self.freed_early = []  # where a stream read memory that was freed before it had finished
        self.contexts = set()  # the indices of the devices that have been woken
        self.largest = 0  # bytes, of any one allocation; set it to 0 to measure from there
        self.index, self.graph = 0, None  # the current device, and the capture under way
        self.streams = []
        self.finished = {}  # by stream, how much of its work the host knows to be done
        self._current, self._hidden, self._target = {}, False, None
        self.latest = torch.device(kind, 0)  # of the last operator

    def tick(self):
        self.now += 1

    @contextlib.contextmanager
    def hidden(self):
        """Tensors are what they really are, and no operator is looked at."""
        before, self._hidden = self._hidden, True
        try:
            yield
        finally:
            self._hidden = before

    def is_hidden(self):
        is_compiling = CompileContext.try_get() or TracingContext.try_get()
        return self._hidden or bool(is_compiling) or dispatch.is_tracing()

    def device(self, device=None):
        """With its index."""
        if device is None or isinstance(device, int):
            return torch.device(self.kind, self.index if device is None else device)
        device = torch.device(device)
        return self.device() if device.type == self.kind and device.index is None else device

    def stream(self, device=None):
        index = self.device(device).index
        if index not in self._current:
            self._current[index] = Stream(index)
        return self._current[index]

    @contextlib.contextmanager
    def on_stream(self, stream):
        before = self.index, self.stream(stream.device)
        self.index, self._current[stream.device.index] = stream.device.index, stream
        try:
            yield
        finally:
            self.index, self._current[stream.device.index] = before

    @contextlib.contextmanager
    def on_device(self, device):
        before, self.index = self.index, self.device(device).index
        try:
            yield
        finally:
            self.index = before

    def forbid_in_capture(self, what):
        if self.graph is not None:
            raise Refused(f"{what} cannot be captured, at {_caller()}")

    def wait(self, why, *streams):
        self.forbid_in_capture(why)
        self.waits.append(f"{why} at {_caller()}")
        for stream in streams:
            _merge(self.finished, stream.after)

    def synchronize(self, device=None):
        device = self.device(device)
        self.contexts.add(device.index)
        self.wait("synchronize", *(s for s in self.streams if s.device == device))

    def is_ordered(self, work, stream):
        """Whether `stream`, or the host if that is None, comes after a piece of work."""
        source, number = work
        known = self.finished.get(source, 0), stream.after.get(source, 0) if stream else 0
        return max(known) >= number

    def read(self, tensor, stream):
        memory = memory_of(tensor)
        if memory is None:
            return
        if memory.written and not self.is_ordered(memory.written, stream):
            reader = "the host" if stream is None else "another stream"
            raise Refused(f"{reader} may read this before it is written, at {_caller()}")
        if stream is not None and memory.home not in (None, stream) and self.graph is None:
            memory.borrowed[stream] = stream.after[stream], _caller()

    def allocate(self, tensor, device):
        """`device` is the CPU for pinned memory."""
        if device.type == "mps" and tensor.dtype is torch.float64:
            raise Refused(f"mps has no float64, at {_caller()}")
        storage, memory = _storage(tensor), Memory(device, graph=self.graph)
        setattr(storage, _TAG, memory)
        if device != CPU:
            memory.home, self.largest = self.stream(device), max(self.largest, storage.nbytes())
            weakref.finalize(storage, self._free, memory).atexit = False

    def _free(self, memory):
        for stream, (number, place) in memory.borrowed.items():
            if not (stream in memory.announced or self.is_ordered((stream, number), memory.home)):
                self.freed_early.append(place)

    def launch(self, device, op, args, kwargs, written):
        """Run an operator as the next piece of work on the current stream of a device."""
        stream, operands = self.stream(device), _tensors((args, kwargs))
        self.contexts.add(device.index)
        self.latest = device
        stream.advance()
        if self.graph is None:
            for tensor in operands:
                self.read(tensor, stream)
        else:
            self.graph.remember(operands)
        with self.hidden():
            result = op(*args, **kwargs)
        known = {id(_storage(tensor)) for tensor in operands}
        made = [tensor for tensor in _tensors(result) if id(_storage(tensor)) not in known]
        for tensor in made:
            self.allocate(tensor, device)
        for memory in filter(None, map(memory_of, [*written, *made])):
            memory.written = stream, stream.after[stream]
        if self.graph is not None:
            self.graph.add(op, args, kwargs, result)
        return result

    def copy(self, target, source, non_blocking=False):
        to, origin = device_of(target), device_of(source)
        arguments = aten.copy_.default, (target, source), {}, [target]
        if CPU not in (to, origin):  # torch orders the two devices' streams around such a copy
            self.stream(origin).wait_stream(self.stream(to))
            self.launch(origin, *arguments)
            self.stream(to).wait_stream(self.stream(origin))
            return target
        device, host = (origin, target) if to == CPU else (to, source)
        is_pinned = memory_of(host) is not None
        if non_blocking and self.kind == "mps":
            raise Refused(f"mps would use the host's memory after this copy, at {_caller()}")
        if not is_pinned:
            self.forbid_in_capture("a copy of pageable memory")
        self.launch(device, *arguments)
        if not non_blocking or (to == CPU and not is_pinned):
            self.wait("a blocking copy", self.stream(device))
        return target

    def moved(self, tensor, device, dtype, non_blocking):
        with self.hidden():
            target = torch.empty_like(tensor, dtype=dtype, device=CPU, requires_grad=False)
        if device != CPU or non_blocking:
            self.allocate(target, device)
        return self.copy(target, tensor, non_blocking)

    def run(self, op, args, kwargs):
        """Any operator that reaches the dispatcher."""
        name, operands = op._schema.name.partition("::")[2], _tensors((args, kwargs))
        if op is aten._to_copy.default and self._target is not None:
            (device, non_blocking), self._target = self._target, None
            return self.moved(args[0], device, kwargs.get("dtype"), non_blocking)
        if op is aten.copy_.default and device_of(args[0]) != device_of(args[1]):
            return self.copy(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags or (op.is_view and not _is_composite(op)):
            return op(*args, **kwargs)
        if name.startswith("_foreach") and len(set(map(device_of, _tensors(args[0])))) > 1:
            return self._one_by_one(op, args, kwargs)
        if name == "_foreach_copy_" and device_of(args[0][0]) != device_of(args[1][0]):
            for target, source in zip(*args[:2], strict=True):
                self.run(aten.copy_.default, (target, source, *args[2:]), kwargs)
            return None

        if self.kind == "mps" and _is_asked_by_torch():  # as if the graph had been traced for it
            narrowed = {torch.float64: torch.float32}
            args, kwargs = tree_map_only(torch.dtype, lambda d: narrowed.get(d, d), (args, kwargs))
        named, pins = kwargs.get("device"), kwargs.get("pin_memory")
        kwargs = kwargs | {"pin_memory": False} if pins else kwargs
        written = _written(op, args, kwargs)
        if named is not None and named.type == self.kind:
            device, kwargs = self.device(named), kwargs | {"device": CPU}
            if op is aten._to_copy.default and device != device_of(args[0]):
                return self.moved(args[0], device, kwargs.get("dtype"), kwargs.get("non_blocking"))
        elif named == CPU and not operands and not pins and _is_asked_by_torch():
            device = self.latest
        else:
            device = self._common_device(name, args, kwargs, written)
        if device == CPU:
            for tensor in operands:
                self.read(tensor, None)
            result = op(*args, **kwargs)
            if pins:
                self.allocate(result, CPU)
            return result
        if _makes_the_host_read(op, name, args):
            self.wait(name, self.stream(device))
        self.largest = max(self.largest, _widened_bytes(name, args, kwargs))
        return self.launch(device, op, args, kwargs, written)

    def _common_device(self, name, args, kwargs, written):
        given = _tensors((args, {key: value for key, value in kwargs.items() if key != "lr"}))
        devices = {device_of(tensor) for tensor in given} - {CPU}
        on_host = [t for t in given if device_of(t) == CPU and t.numel()]
        if name in ("index", "index_put_", "index_put") and device_of(args[0]) != CPU:
            if any(tensor.dim() for tensor in on_host):
                self.wait("an index from the host", self.stream(device_of(args[0])))
        elif len(devices) > 1 or (
            devices
            and any(
                t.dim() or name.startswith(_TAKE_NO_HOST_SCALAR) or any(t is w for w in written)
                for t in on_host
            )
        ):
            raise Refused(f"{name} was given tensors on two devices, at {_caller()}")
        return next(iter(devices), CPU)

    def _one_by_one(self, op, args, kwargs):
        """A foreach operator takes a list on several devices, if each position is on one."""
        results = []
        for at in range(len(args[0])):
            some = [arg[at : at + 1] if isinstance(arg, list | tuple) else arg for arg in args]
            results += self.run(op, some, kwargs) or ()
        return results or None


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = _machine.device(device)
        self.after = {self: 0}  # by stream, how much of its work comes before this one's next
        self._idle_from = 0
        _machine.streams.append(self)

    def advance(self):
        self.after[self] += 1
        self._idle_from = _machine.now + _machine.lag

    def query(self):
        _machine.forbid_in_capture("a query of a stream")
        if _machine.now >= self._idle_from:
            _merge(_machine.finished, self.after)
        return _machine.is_ordered((self, self.after[self]), None)

    def synchronize(self):
        _machine.wait("synchronize", self)

    def wait_stream(self, other):
        _merge(self.after, other.after)

    def wait_event(self, event):
        _merge(self.after, event.after)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def is_capturing(self):
        return _machine.graph is not None


class Event:
    """`torch.cuda.Event`."""

    def __init__(self, *args, **kwargs):
        self.after, self._due = {}, 0

    def record(self, stream=None):
        stream = stream or _machine.stream()
        _machine.contexts.add(stream.device.index)
        stream.advance()
        self.after, self._due = dict(stream.after), _machine.now + _machine.lag

    def wait(self, stream=None):
        (stream or _machine.stream()).wait_event(self)

    def query(self):
        _machine.forbid_in_capture("a query of an event")
        if _machine.now >= self._due:
            _merge(_machine.finished, self.after)
        return all(_machine.is_ordered(work, None) for work in self.after.items())

    def synchronize(self):
        if not self.query():
            _machine.wait("an event", self)


class GenericEvent(Event):
    """`torch.Event`. It sets the current device again when it is done, which wakes that device."""

    def record(self, stream=None):
        super().record(stream)
        _machine.contexts.add(_machine.index)


class Graph:
    """`torch.cuda.CUDAGraph`. It keeps its own pool alive, and only the address of all else."""

    def __init__(self):
        self._calls, self._before = [], {}

    @contextlib.contextmanager
    def capturing(self, pool=None, stream=None, **_):
        _machine.synchronize()
        with _machine.on_stream(stream or Stream()):
            _machine.graph = self
            try:
                yield
            finally:
                _machine.graph = None
                self._undo()

    def remember(self, operands):
        for tensor in operands:
            memory = memory_of(tensor)
            if memory is not None and memory.graph is not self and memory not in self._before:
                with _machine.hidden():
                    storage = _storage(tensor)
                    self._before[memory] = weakref.ref(storage), storage.clone(), memory.written

    def add(self, op, args, kwargs, result):
        self._calls.append((op, *tree_map_only(Tensor, self._address, (args, kwargs, result))))

    def _address(self, tensor):
        memory, storage = memory_of(tensor), _storage(tensor)
        layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        if memory is None:  # a scalar from the host is fixed in the graph
            with _machine.hidden():
                storage = storage.clone()
        is_ours = memory is None or (memory.graph is self and memory.device != CPU)
        return _Address(weakref.ref(storage), storage if is_ours else None, *layout, _caller())

    def _undo(self):
        """A capture computes nothing. Its operators have run only to give their shapes."""
        with _machine.hidden():
            for memory, (reference, values, written) in self._before.items():
                memory.written = written
                if (storage := reference()) is not None:
                    storage.copy_(values)
            for address in tree_leaves([result for *_, result in self._calls]):
                if isinstance(address, _Address) and address.held is not None:
                    address.held.fill_(255)  # a NaN in each floating dtype
                    getattr(address.held, _TAG).written = None
        self._before.clear()

    @never_traced
    def replay(self):
        stream = _machine.stream()
        with _machine.hidden(), torch.no_grad():
            for op, *addresses in self._calls:
                args, kwargs, results = tree_map_only(_Address, _Address.tensor, addresses)
                stream.advance()
                for tensor in _tensors((args, kwargs)):
                    _machine.read(tensor, stream)
                computed = op(*args, **kwargs)
                for result, value in zip(_tensors(results), _tensors(computed), strict=True):
                    if _storage(result) is not _storage(value):
                        result.copy_(value)
                for memory in filter(None, map(memory_of, _written(op, args, kwargs))):
                    memory.written = stream, stream.after[stream]


@dataclasses.dataclass(eq=False)
class _Address:
    storage: weakref.ref
    held: object
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple
    place: str

    def tensor(self):
        if (storage := self.storage()) is None:
            raise Refused(f"a replay uses memory that has been freed, captured at {self.place}")
        empty = torch.empty(0, dtype=self.dtype, device=CPU)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class _Operators(dispatch.UntracedMode):
    @never_traced
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if _machine.is_hidden() or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **(kwargs or {}))
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # as a DTensor: its operators on plain tensors come back here
        return _machine.run(op, args, kwargs or {})


_machine = None


@contextlib.contextmanager
def machine(kind="cuda", lag=2):
    """Pretend to have two devices of this kind: "cuda", or "mps" for one with no fast path."""
    global _machine
    _let_torch_settle()
    tables = trace_rules.get_tensor_method(), trace_rules.get_torch_obj_rule_map()
    guarded.reset()
    _forget_the_device()
    owners, _machine, mode = core.runtime.owners, Machine(kind, lag), _Operators()
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in _replacements(mode):
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        stack.enter_context(mode)
        try:
            yield _machine
        finally:
            try:
                guarded.reset()  # while the events that it waits for still mean something
            finally:
                core.runtime.owners = owners
                _forget_the_device()
                if trace_rules.get_tensor_method() is not tables[0]:
                    trace_rules.clear_lru_cache()  # Dynamo has listed the replacements since
                _machine._hidden = True  # for a module that has imported one of the replacements


def memory_of(tensor):
    return getattr(_storage(tensor), _TAG, None)


def device_of(tensor):
    memory = memory_of(tensor)
    return CPU if memory is None else memory.device


@functools.cache
def _let_torch_settle():
    """What torch sets up once must be the real thing."""
    if torch.cuda.is_available():
        torch.cuda.init()
    torch.utils._device._device_constructors()
    torch.overrides.get_overridable_functions()
    torch.compile(lambda x: torch.sin(x), backend="aot_eager")(torch.ones(1))


def forget_constants():
    """Empty guarded's bounded caches, as a long run might."""
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("guarded.") else ():
            if isinstance(value, functools._lru_cache_wrapper) and value.cache_info().maxsize:
                value.cache_clear()


def _forget_the_device():
    """guarded keeps some tensors and events by device, which must not pass to another machine."""
    forget_constants()
    capture._room.clear()
    capture._captured.clear()


def _storage(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = getattr(tensor, "_local_tensor", tensor)
        tensor = tensor._values() if tensor.is_sparse else tensor
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _merge(into, other):
    for stream, number in other.items():
        into[stream] = max(number, into.get(stream, 0))


def _written(op, args, kwargs):
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return _tensors([given.get(name) for name in names])


def _is_composite(op):
    """In inference mode such an operator arrives whole, and `reshape` or `to` may copy."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _makes_the_host_read(op, name, args):
    if name == "index":
        return any(index.dtype is torch.bool for index in _tensors(args[1]))
    return name in ("item", "is_nonzero") or not _READ_BY_THE_HOST.isdisjoint(op.tags)


def _widened_bytes(name, args, kwargs):
    """A CUDA reduction to float64 first converts all of its input. The kernel for a list does not,
    if it knows the order and each tensor is dense."""
    dtype = kwargs.get("dtype", args[-1] if args else None)
    if dtype is not torch.float64 or name not in ("sum", "linalg_vector_norm", "_foreach_norm"):
        return 0
    tensors = _tensors(args[0])
    is_dense = all(map(torch._prims_common.is_non_overlapping_and_dense_or_false, tensors))
    if name == "_foreach_norm" and is_dense and args[1] in (1, 2, float("inf")):
        return 0
    return max(8 * tensor.numel() * (tensor.dtype is not dtype) for tensor in tensors)


def _frames():
    frame = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename != __file__:
            yield frame
        frame = frame.f_back


def _caller():
    frame = next(f for f in _frames() if not f.f_code.co_filename.startswith(torch.__path__[0]))
    return f"{frame.f_code.co_filename.rpartition('/guarded/')[2]}:{frame.f_lineno}"


def _is_asked_by_torch():
    """A traced graph, or a derivative in C++, names the CPU where it means its operands' device."""
    for frame in _frames():
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        is_a_graph = "<eval_with_key>" in file or file.endswith(("interpreter.py", "replay.py"))
        if is_a_graph or function == "_engine_run_backward":
            return True
        if not (file.startswith(torch.__path__[0]) or function == "__torch_dispatch__"):
            break
    return False


def _unless_hidden(real, pretended):
    @never_traced
    def either(*args, **kwargs):
        if torch.compiler.is_dynamo_compiling() or _machine.is_hidden():
            return real(*args, **kwargs)
        return pretended(*args, **kwargs)

    either.__name__ = real.__name__  # by which Dynamo knows a tensor's method
    return either


def _property(name, of_device):
    real = getattr(_REAL, name).__get__

    def pretended(tensor):
        return real(tensor) if (device := device_of(tensor)) == CPU else of_device(device)

    return property(_unless_hidden(real, pretended))


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    dtype, layout = dtype or tensor.dtype, layout or torch.preserve_format
    if device is not None and device.type not in ("cpu", _machine.kind):
        return _REAL.to(tensor, *args, **kwargs)
    if device is None or _machine.device(device) == device_of(tensor):
        return _REAL.to(tensor, dtype, copy=copy, memory_format=layout)
    if torch.is_grad_enabled() and tensor.requires_grad:
        return _Move.apply(tensor, _machine.device(device), dtype, non_blocking)
    return _Move.forward(None, tensor, _machine.device(device), dtype, non_blocking)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, device, dtype, non_blocking):
        if context is not None:
            context.origin = tensor.device, tensor.dtype
        _machine._target = device, non_blocking
        try:
            return aten._to_copy.default(tensor, dtype=dtype)
        finally:
            _machine._target = None

    @staticmethod
    def backward(context, gradient):
        return gradient.to(*context.origin), None, None, None


def _tolist(tensor):
    if (device := device_of(tensor)) != CPU:
        _machine.wait("tolist", _machine.stream(device))
    _machine.read(tensor, None)
    with _machine.hidden():
        return _REAL.tolist(tensor)


def _pinned(tensor):
    pinned = tensor.clone()
    _machine.allocate(pinned, CPU)
    return pinned


def _from_data(real):
    """`torch.tensor` and its like fill a tensor on the host, and then move it."""

    def make(data, *args, device=None, pin_memory=False, requires_grad=False, **kwargs):
        device = torch.utils._device.CURRENT_DEVICE if device is None else device
        if device is None and not pin_memory:
            made = real(data, *args, **kwargs)
        else:
            made = real(data, *args, device=CPU, **kwargs)
            made = _pinned(made) if pin_memory else made.to(device)
        return made.requires_grad_() if requires_grad else made

    return make


def _clone_storage(real, storage):
    """For `copy.deepcopy`."""
    with _machine.hidden():
        clone = real(storage)
    if (memory := getattr(storage, _TAG, None)) is not None:
        setattr(clone, _TAG, Memory(memory.device))
    return clone


def _grouped(lists, with_indices=False):
    groups = {}
    for index, first in enumerate(lists[0]):
        parts, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        indices += [index] * with_indices
        for part, tensors in zip(parts, lists, strict=True):
            part += tensors[index : index + 1]
    return groups


def _synchronize_any(device=None):
    """Like `torch.Event`, `torch.accelerator.synchronize` wakes the current device."""
    _machine.synchronize(device)
    _machine.contexts.add(_machine.index)


def _replacements(mode):
    gpu, kind, real_unobserved = _machine, _machine.kind, dispatch.unobserved

    @contextlib.contextmanager
    def unobserved():
        """The operators that guarded hides from the user's modes still run on the device."""
        with (
            _python_dispatch._disable_current_modes(),
            real_unobserved(),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.PythonTLSSnapshot, False),
        ):
            dispatch.push_mode(mode)
            try:
                yield
            finally:
                dispatch.pop_mode()

    def describe(program, real=Program.__post_init__):
        """It was traced with CPU tensors. Take it to run where the last operator did."""
        real(program)
        program.devices += [gpu.latest] if gpu.contexts else []

    functions = {
        Tensor: {
            "to": _to,
            "cpu": lambda tensor: _to(tensor, CPU),
            "cuda": lambda t, device=None, **options: _to(t, gpu.device(device), **options),
            "get_device": lambda t: -1 if device_of(t) == CPU else device_of(t).index,
            "tolist": _tolist,
            "pin_memory": _pinned,
            "is_pinned": lambda t: memory_of(t) is not None and device_of(t) == CPU,
            "record_stream": lambda tensor, stream: memory_of(tensor).announced.add(stream),
        },
        torch.UntypedStorage: {
            "clone": functools.partial(_clone_storage, torch.UntypedStorage.clone)
        },
        torch: {"tensor": _from_data(torch.tensor), "as_tensor": _from_data(torch.as_tensor)},
        torch.accelerator: {
            "current_accelerator": lambda check_available=False: torch.device(kind),
            "current_device_index": lambda: gpu.index,
            "current_stream": gpu.stream,
            "synchronize": _synchronize_any,
        },
        sys.modules["torch.optim.optimizer"]: {"_group_tensors_by_device_and_dtype": _grouped},
    }
    if kind == "mps":
        functions[torch.mps] = {
            "is_available": lambda: True,
            "synchronize": gpu.synchronize,
            "_get_default_mps_generator": lambda: torch.default_generator,
        }
    else:
        functions[torch.cuda.amp.common] = {"amp_definitely_not_available": lambda: False}
        functions[torch.cuda] = {
            "_lazy_init": lambda: None,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: gpu.graph is not None,
            "current_device": lambda: gpu.index,
            "current_stream": gpu.stream,
            "synchronize": gpu.synchronize,
            "stream": gpu.on_stream,
            "device": gpu.on_device,
            "_sleep": lambda cycles: gpu.stream().advance(),
        }
        yield torch._C, "_cuda_getCurrentRawStream", lambda index: id(gpu.stream(index))
        yield torch.cuda, "default_generators", (torch.default_generator,) * 2
        yield torch.cuda, "Stream", Stream
        yield torch.cuda, "Event", Event
        yield torch.cuda, "CUDAGraph", Graph
        yield torch.cuda, "graph", Graph.capturing
    for owner, table in functions.items():
        for name, pretended in table.items():
            yield owner, name, _unless_hidden(getattr(owner, name), pretended)
    yield torch, "Event", GenericEvent
    yield Tensor, "device", _property("device", lambda device: device)
    yield Tensor, "is_cpu", _property("is_cpu", lambda device: False)
    yield Tensor, f"is_{kind}", _property(f"is_{kind}", lambda device: True)
    yield dispatch, "unobserved", unobserved
    yield Program, "__post_init__", describe
