"""Run a probed graph and record it. This is all that a healthy step does for each graph."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from torch import Tensor

from guarded.backends.compiled_autograd import take_over
from guarded.compiler import compiled_autograd, engine, frames
from guarded.health import sampling
from guarded.records import streams, verdict
from guarded.records.allowance import keep, limit_forward
from guarded.records.program import Program
from guarded.records.record import RECORD, Record
from guarded.runtime import backward, calls, core, crashes, fused_norms


def around_graph(compiled: Callable[..., Any], held: Sequence[Tensor] = ()) -> Callable[..., Any]:
    """Wrap a whole compiled graph, to see its arguments and results as the user's code does.

    `held` are the parameters and buffers that the graph holds itself. They follow its arguments.
    """
    compiled = frames.undisabled(compiled)

    @frames.never_traced
    def guarded_graph(*arguments: Any) -> Any:
        thread = core.runtime.thread
        thread.arguments = [*arguments, *held]
        try:
            results = compiled(*arguments)
        finally:
            record, thread.arguments, thread.record = thread.record, None, None
        if record is not None:  # none has run when DDP's splitter asks for fake results
            _note_results(record, results)
        return results

    return guarded_graph


def run_forward(program: Program, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    thread = core.runtime.thread
    arguments, thread.arguments = thread.arguments, None
    is_bare = arguments is None  # AOTAutograd has called it with no Dynamo around
    record = calls.new_record(program, inputs[:] if is_bare else arguments)
    call, step = record.call, record.call.step
    step.bytes += program.footprint
    record.memory, record.compiled = [] if call.captured else keep(program, inputs, step), compiled
    to_sample = inputs[:] if sampling.sampler.requests and program.trains else None
    try:
        outputs = _run(record, compiled, inputs)
    except (RuntimeError, IndexError) as error:
        crashes.explain_graph(error, record)
        raise
    _link_arguments(record)
    step.add(record)
    if call.frame is not None:
        call.records.append(record)
    if to_sample is not None:
        sampling.sampler.take(record, to_sample, outputs)
    if program.trains and (is_bare or program.result_with_node is None):
        _hang_on(frames.node_of_forward(), record)
    if program.saved_inputs or not program.trains or engine.saved_tensor_hooks(True):
        limit_forward(record, outputs)
    if is_bare:
        calls.end_bare_graph(record, outputs)
    else:
        thread.record = record
    return outputs


def run_backward(program: Program, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    forward = getattr(engine.current_node(), RECORD, None)
    if forward is None:
        raise RuntimeError(
            "this backward graph is guarded but its forward is not; use guarded for both"
        )
    whole, step = backward.join(), forward.call.step
    if step.held_weakly:
        step.take_hold()
    memory = keep(program, inputs, step) if forward.memory else []
    record = Record(program, forward.call, None, memory, forward)
    outputs = _run(record, compiled, inputs)
    whole.records.append(record)
    forward.went_back = step.finished = True
    if whole.weight is None and program.sample_leaf is not None:
        whole.reach(forward.state[program.sample_leaf])
    if forward.binding.needs_stamps:
        whole.stamps.append(fused_norms.stamp(record, outputs))
    if memory and not step.suspicious:
        whole.make_room(record)
    return outputs


def _run(record: Record, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    """Take the readings off the outputs, before AOTAutograd sees those."""
    outputs, program = compiled(inputs), record.program
    if not program.probes:
        return outputs
    vector = record.vector = outputs[-1].clone() if program.recycles_outputs else outputs[-1]
    if not vector.is_cpu:
        record.stream = streams.of(vector)
    elif verdict.clock is None and record.is_unusual():
        record.step.suspicious = True  # known at once here, so no input of this step is let go
    return outputs[:-1]


def _link_arguments(record: Record) -> None:
    """Note where each activation came from, and hold none but the leaves."""
    state: Any = record.state
    sources = record.sources = []
    given = record.call.given or ()
    for index in record.program.activations:
        value = state[index]
        grad_fn = value.grad_fn
        sources.append((index, ref(value), grad_fn, id(value) in given))
        # The inputs of a recomputation look like leaves, but their gradients travel on.
        if grad_fn is not None or not value.requires_grad or record.call.recomputes:
            state[index] = None


def _note_results(record: Record, results: Any) -> None:
    if not isinstance(results, (list, tuple)):
        return
    program = record.program
    record.outputs = [ref(value) if isinstance(value, Tensor) else None for value in results]
    if record.context is not None:
        nodes = [getattr(value, "grad_fn", None) is record.context() for value in results]
        program.result_with_node = nodes.index(True) if True in nodes else None
    elif program.result_with_node is not None:
        _hang_on(results[program.result_with_node].grad_fn, record)
    if record.call.frame is None:
        calls.end_whole_graph(record, results)


def _hang_on(node: Any, record: Record) -> None:
    """The record then lives for as long as its backward can run."""
    program, step = record.program, record.call.step
    setattr(node, RECORD, record)
    record.context = ref(node)
    if step.first_node is None:
        step.first_node = record.context
    if type(node) is not program.node_type:
        program.node_type = type(node)
        compiled_autograd.on_capture(node, take_over)
