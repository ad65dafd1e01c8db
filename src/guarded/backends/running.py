"""Run a probed graph and record it. This is all that a healthy step does for each graph."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from guarded.backends.compiled_autograd import take_over
from guarded.compiler import compiled_autograd, engine, frames
from guarded.health import sampling
from guarded.records.memory import charge, finite_steps_wanted, keep
from guarded.records.program import Program
from guarded.records.record import MOST_LINKED, NOTHING_KEPT, RECORD, Link, Record
from guarded.records.verdict import Readings
from guarded.runtime import backward, calls, coverage, crashes, fused_norms, invocations, pending


class _Thread(threading.local):
    # The arguments of the graph that is about to run. It puts its record in their place.
    entered: Any = None


_thread = _Thread()

# The constructors that `dataclass` and `NamedTuple` write cost more than all else in a record.
_new, _new_tuple, _caller = object.__new__, tuple.__new__, sys._getframe


def around_graph(compiled: Callable[..., Any], held: Sequence[Tensor] = ()) -> Callable[..., Any]:
    """Wrap a whole compiled graph, to see its arguments and results as the user's code does.

    `held` are the parameters and buffers that the graph holds itself. They follow its arguments.
    """
    compiled, held = frames.undisabled(compiled), tuple(held)
    # Dynamo compiles again if this changes, and AOTAutograd hides it while the graph runs.
    autocast = invocations.current_autocast()

    @frames.never_traced
    def guarded_graph(*arguments: Any) -> Any:
        entered: list[Any] = [*arguments, *held]
        _thread.entered = cell = [entered, autocast]
        try:
            results = compiled(*arguments)
        finally:
            _thread.entered = None
        record: Any = cell[0]  # none has run when DDP's splitter asks for fake results
        if record is not entered and isinstance(results, (list, tuple)):
            outputs = record.call.outputs[record.number] = []
            for result in results:
                outputs.append(ref(result) if isinstance(result, Tensor) else None)
        return results

    return guarded_graph


def run_forward(program: Program, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    cell, _thread.entered = _thread.entered or [list(inputs), None], None
    state, trains = cell[0], program.trains
    context, frame, variables, root, module = frames.locate(_caller(1), trains, calls.END_OF_CALL)
    call = calls.join(frame, variables, root)
    step = call.step
    step.bytes += program.footprint
    weight = None if program.first_state is None else state[program.first_state]
    if (key := (program.key, id(call.root), id(module), id(weight))) not in coverage.noted:
        coverage.note(key, Record(program, call, None, [], state=state, module=module))
    memory = [] if call.captured else keep(program, inputs, step.bytes)
    if call.invocation is NOTHING_KEPT and (program.is_part or root is not module):
        invocations.keep(call, variables, program, cell[1])
    if pending.owners and key not in pending.introduced and not call.captured:
        pending.introduce(key, program, state, call.root)
    to_sample = list(inputs) if trains and sampling.requests else None

    try:
        outputs, readings = compiled(inputs), None
    except (RuntimeError, IndexError) as error:
        crashes.explain_graph(
            error, Record(program, call, None, memory, state=state, module=module)
        )
        raise

    if program.probes:
        vector, outputs = outputs[-1], outputs[:-1]
        readings = Readings(vector.clone() if program.recycles_outputs else vector)
    clean = readings is None or readings.clean
    links, node = {}, ref(context) if trains else None
    # Blame never leads into a graph whose results were all probed and found finite.
    if trains or not clean or program.signature.updates:
        given = calls.given(call, variables) if call.given is None else call.given
        for index in program.activations:
            value = state[index]
            links[index] = _new_tuple(
                Link, (ref(value), grad_fn := value.grad_fn, id(value) in given)
            )
            # The inputs of a recomputation look like leaves, but their gradients travel on.
            if grad_fn is not None or not value.requires_grad or call.recomputes:
                state[index] = None
    else:
        state = ()
    record = cell[0] = _new(Record)
    vars(record).update(
        program=program, call=call, readings=readings, memory=memory, number=len(call.records),
        state=state, links=links, module=module, context=node, companions=[], compiled=compiled,
    )  # fmt: skip
    call.records.append(record)
    if to_sample is not None:
        sampling.take(record, to_sample, outputs)
    step.records.append(ref(record))
    del step.records[:-MOST_LINKED]
    if trains:
        setattr(context, RECORD, record)  # it now lives for as long as its backward can run
        step.first_node = step.first_node or node
        if type(context) is not program.node_type:
            program.node_type = type(context)
            compiled_autograd.on_capture(context, take_over)

    is_read = readings is None or readings.values is not None
    if is_read and not clean and record.is_unusual():
        step.suspicious = True
    if memory and not step.suspicious:
        limit = program.options.replay_bytes
        if trains and engine.saved_tensor_hooks(True) and not call.recomputes:
            # Checkpointing and offloading exist to free activations: hold large ones weakly.
            kept = memory[0]
            charge(limit, step.bytes, memory)
            if not memory:
                kept.hold_weakly(program.varying)
                memory.append(kept)
                step.held_weakly = step.held_weakly or []
                step.held_weakly.append(memory)  # type: ignore[attr-defined]
        elif trains:
            if program.saved_inputs:
                memory[0].share_saved(program, outputs)
        elif clean and not torch.is_grad_enabled():
            memory.clear()
        elif clean or program.graph_break or not is_read:  # else its result may be a fault
            charge(limit, step.bytes, memory)
    if frame is None:
        calls.end_bare_graph(record, outputs)
    return outputs


def run_backward(program: Program, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    forward = getattr(engine.current_node(), RECORD, None)
    if forward is None:
        raise RuntimeError(
            "this backward graph is guarded but its forward is not; use guarded for both"
        )
    call, step = forward.call, forward.call.step
    whole = backward.unfinished.get(engine.backward_id()) or backward.join()
    if step.held_weakly:
        step.take_hold()
    memory = keep(program, inputs, step.bytes) if forward.memory else []

    outputs, readings = compiled(inputs), None

    if program.probes:
        vector, outputs = outputs[-1], outputs[:-1]
        readings = Readings(vector.clone() if program.recycles_outputs else vector)
    record = _new(Record)
    vars(record).update(
        program=program, call=call, readings=readings, memory=memory, forward=forward, links={}
    )
    whole.records.append(record)
    call.went_back += (forward.number,)
    step.finished = True
    if call.invocation:
        call.invocation[0].went_back = True
        if call.frame is not None:  # a whole step in one function, which must not run again
            call.invocation.clear()
    if program.sample_leaf is not None:
        leaf = forward.state[program.sample_leaf]
        is_clear = leaf is None or leaf.grad is None
        whole.accumulates |= not is_clear
        if program.has_weights and leaf is not None:
            whole.turn = step.number, leaf, is_clear
        if (program.key, id(leaf) if program.has_weights else 0) not in fused_norms.plain:
            fused_norms.note(record, outputs, whole.gradients)

    is_read = readings is None or readings.values is not None
    if is_read and readings is not None and not readings.clean and record.is_unusual():
        step.suspicious = True
    if not step.suspicious:
        done = [] if whole.retained else forward.memory
        if is_read and not finite_steps_wanted:
            memory.clear()
            done.clear()
        elif memory or done:
            charge(program.options.replay_bytes, step.bytes, memory, done, call.invocation)
    return outputs
