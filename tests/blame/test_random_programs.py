"""Random programs, judged by an oracle that only runs them eagerly.

The oracle finds the causes of a fault by setting off one thing at a time, and notes the operands of
each hazard. Every row of the report is held against that.

For a long run, which prints its tally:

    GUARDED_PROGRAMS=5000 GUARDED_INNER=aot_eager pytest -s tests/blame/test_random_programs.py

GUARDED_SEED is the number of the first program, and GUARDED_DEVICE chooses another device.
"""

import collections
import contextlib
import os
import re
import sys
import traceback

import pytest
import torch
import torch._inductor.config
from random_programs import FILE, build, program_of

import guarded
from guarded.testing import held_back

COUNT = int(os.environ.get("GUARDED_PROGRAMS", "25"))
INNER = os.environ.get("GUARDED_INNER", "aot_eager")
DEVICE = os.environ.get("GUARDED_DEVICE", "cpu")
SEED = int(os.environ.get("GUARDED_SEED", "0"))

TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}

Outcome = collections.namedtuple("Outcome", "result buffer gradients")


class Witness(torch.overrides.TorchFunctionMode):
    """The last call on each line of a program's forward: its tensor operands and its result."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        given = [value.detach().clone() for value in args if isinstance(value, torch.Tensor)]
        result, frame = func(*args, **(kwargs or {})), sys._getframe(1)
        while frame is not None and frame.f_globals["__name__"].startswith("torch"):
            frame = frame.f_back
        if frame is not None and frame.f_code.co_filename == FILE:
            is_tensor = isinstance(result, torch.Tensor)
            self.calls[frame.f_lineno] = given, result.detach().clone() if is_tensor else None
        return result


def run(program, model, call, plants, witness=contextlib.nullcontext()):  # noqa: B008
    torch.manual_seed(0)
    given = {"x": torch.randn(4, 4), "weight": torch.randn(4, 4) / 2}
    given |= {"g0": torch.ones(4, 4), "g1": torch.ones(4, 4)}
    for name, row, column, value in plants:
        given[name][row, slice(None) if column is None else column] = value
    model.zero_grad()
    model.mean.zero_()
    model.weight.data.copy_(given.pop("weight"))
    model.bias.data.copy_(torch.linspace(-1, 1, 4))
    with torch.set_grad_enabled(program.trains):
        with witness:
            result = call(*(value.to(DEVICE, program.dtype) for value in given.values()))
        if result.requires_grad:
            (result if program.ending == "loss" else result.square().mean()).backward()
    gradients = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
    return Outcome(result.detach(), model.mean.clone(), gradients)


class Oracle:
    def __init__(self, program, plants):
        model, witness = build(program, DEVICE), Witness()
        self.program, self.plants = program, plants
        self.outcome = run(program, model, model, plants, witness)
        self.calls = witness.calls
        # What the last line casts or picks from.
        last = len(program.source.splitlines())
        is_hidden = program.ending in ("pixels", "classes")
        self.floats = self.calls[last][0][0] if is_hidden else self.outcome.result

    def reached(self, outcome=None):
        """What is non-finite and matters, by the words of a report."""
        result, buffer, gradients = outcome or self.outcome
        result, ending = result if result.is_floating_point() else self.floats, self.program.ending
        found = {f"the gradient of {n}" for n, g in gradients.items() if not g.isfinite().all()}
        found |= {"the buffer mean"} if not buffer.isfinite().all() else set()
        if ending == "loss" and not result.isfinite():
            found.add("the loss")
        if not self.program.trains and result.isnan().any():
            found.add("the result")
        return found

    def may_have_overflowed(self):
        """An Inf in a result is a fault if an overflow made it, which only `exp` does here."""
        has_exp = any(hazard.op == "exp" for hazard in self.program.hazards)
        return has_exp and not self.program.trains and bool(self.floats.isinf().any())

    def causes(self):
        """The (phase, tensor or hazard) of each plant that makes a fault alone, or whose Inf runs
        into the elements of one that does; else of all of them."""
        alone, joint, together = set(), set(), set()
        for plant in self.plants:
            single = Oracle(self.program, [plant])
            if plant[0] in ("x", "weight"):
                found = {("input" if plant[0] == "x" else "parameter", plant[0])}
            else:
                gate = int(plant[0][1])
                made = single.calls[self.program.hazards[gate].line][1]
                found = set() if made.isfinite().all() else {("forward", gate)}
                # Where the forward value is dropped, the derivative may fail by itself.
                if not found or all("gradient" in what for what in single.reached()):
                    found.add(("backward", gate))
            together |= found
            alone |= found if single.reached() or single.may_have_overflowed() else set()
            joint |= found if any(single.spoils(o) for o in self.plants if o != plant) else set()
        return (alone | joint) if alone else together

    def spoils(self, plant):
        """Whether another hazard's operands are non-finite before its own gate has done a thing."""
        if plant[0] in ("x", "weight"):
            return False
        operands = self.calls[self.program.hazards[int(plant[0][1])].line][0]
        return not all(operand.isfinite().all() for operand in operands)


def describes(row, value, tolerance):
    """Whether a row such as `V: float32[4, 4], min 0, max 2, 1 zero` is true of a tensor."""
    kind, shape, facts = re.fullmatch(r".*?: (\w+)(\[.*?\])(.*)", row).groups()
    counts = {"zero": value == 0, "NaN": value.isnan()}
    counts |= {"+Inf": value.isposinf(), "-Inf": value.isneginf()}
    said = {what: int(n) for n, what in re.findall(r", (\d+) (zero|NaN|.Inf)", facts)}
    finite = value[value.isfinite()].double()
    ends = [finite.min().item(), finite.max().item()] if finite.numel() else []
    said_ends = list(map(float, re.findall(r"(?:min|max) ([^,]+)", facts)))
    return (
        (f"torch.{kind}", shape) == (str(value.dtype), str(list(value.shape)))
        and said == {what: int(where.sum()) for what, where in counts.items() if where.any()}
        and said_ends == pytest.approx(ends, rel=0.006 + tolerance, abs=tolerance)
    )


def check_rows(fault, oracle, outcome, tolerance):
    program, rows = oracle.program, collections.defaultdict(list)
    for label, text in fault.details:
        rows[label].append(text)
    assert (fault.step, fault.microbatch, fault.rank) == (1, 0, 0)
    reached, [said] = oracle.reached(outcome), rows["reached"]
    if several := re.fullmatch(r"the gradients of (\d) parameters, first (\w+)", said):
        assert int(several[1]) == sum("gradient" in what for what in reached)
        said = f"the gradient of {several[2]}"
    assert said in reached or (said == "the result" and oracle.may_have_overflowed())
    names = {"", "...", *(f"hazard{gate}" for gate in range(len(program.hazards)))}
    assert all(set(path.split(" > ")) <= names for path in rows["path"])
    if fault.phase in ("input", "parameter"):
        assert (fault.phase, fault.tensor) in oracle.causes()
        [value] = [value for name, _, _, value in oracle.plants if name == fault.tensor]
        assert fault.kind == str(value)
        assert all(row.endswith(("1 NaN", "1 +Inf")) for row in rows["inputs"])
        return
    [gate] = [gate for gate, hazard in enumerate(program.hazards) if hazard.line == fault.line]
    hazard = program.hazards[gate]
    assert (fault.file, fault.op, fault.suspects) == (FILE, hazard.op, ((FILE, hazard.line),))
    assert (fault.module, fault.module_type) == (f"hazard{gate}", "Hazard")
    assert fault.phase == "outside" if hazard.is_eager else fault.phase != "outside"
    phase = fault.phase if not hazard.is_eager else "backward" if rows["eager"] else "forward"
    assert (phase, gate) in oracle.causes()
    operands, made = oracle.calls[hazard.line]
    if phase == "forward":
        assert (made.isnan() if fault.kind == "nan" else made.isinf()).any()
    for row in rows["inputs"]:
        assert any(describes(row, operand, tolerance) for operand in operands), operands
    yield from ["with its inputs"] if rows["inputs"] else []


def agree(first, second, tolerance):
    pairs = ([o.result, o.buffer, *o.gradients.values()] for o in (first, second))
    return first.gradients.keys() == second.gradients.keys() and all(
        torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
        for a, b in zip(*pairs, strict=True)
    )


def judge(program):
    """Run a program with nothing planted and with everything, and say how each went."""
    torch.compiler.reset()
    guarded.reset()
    faults, model = [], build(program, DEVICE)
    options = {
        "level": program.level,
        "loss_scaling": False,
        "on_fault": faults.append,
        "rerun": True,
    }
    call = torch.compile(model, backend=guarded.backend(inner=INNER, **options))
    optimizer = program.is_protected and guarded.protect(torch.optim.SGD(model.parameters(), 0.01))
    tolerance = TOLERANCE[program.dtype] if INNER == "inductor" else 0
    for plants in dict.fromkeys([(), program.plants]):
        faults.clear()
        with held_back(1) if program.is_late else contextlib.nullcontext() as clock:
            outcome = run(program, model, call, plants)
            before = model.weight.detach().clone()
            if optimizer:
                skipped = optimizer.stats.skipped
                optimizer.step()
            if clock:
                clock.tick()
            guarded.poll()
            reported = optimizer and optimizer.last_fault
            try:
                guarded.check()
            except guarded.NonFiniteError as error:  # for a protected weight that was planted
                assert (error.fault.tensor, plants[-1][0]) == ("weight", "weight")  # noqa: PT017
        if optimizer and optimizer.stats.skipped > skipped:
            assert torch.allclose(model.weight, before, 0, 0, equal_nan=True), "not skipped"
            faults.insert(0, reported)
        oracle = Oracle(program, plants)
        if not agree(outcome, oracle.outcome, tolerance):  # only then is another compile worth it
            twin = build(program, DEVICE)
            expected = run(program, twin, torch.compile(twin, backend=INNER), plants)
            assert agree(outcome, expected, tolerance), "the guard changed the results"
        if not oracle.reached(outcome) and not (faults and oracle.may_have_overflowed()):
            assert not faults, f"false alarm: {faults[0]}"
            yield "quiet"
            continue
        assert faults, "missed"
        fault = faults[0]
        if optimizer and outcome.gradients:
            assert optimizer.stats.skipped == skipped + 1
        assert "failed" not in str(fault), str(fault)
        if not plants or not (oracle.reached() or oracle.may_have_overflowed()):
            yield "found, with no place from the oracle"
            return  # its weights or its step's number may differ from here on
        if not fault.exact:
            assert INNER == "inductor", f"not exact: {fault}"
            yield "found, not exact"
            continue
        try:
            yield from check_rows(fault, oracle, outcome, tolerance)
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"an untrue row in: {fault}") from error
        yield "blamed exactly, in eager code" if fault.phase == "outside" else "blamed exactly"


HARD = {
    828: "only an eager backward shows what a graph made",
    1375: "the derivative of a maximum fails on a NaN without reading it",
    2614: "the same, for a NaN from eager code",
    2785: "an Inf from eager code looks like a mask",
    3522: "a buffer that is all Inf is no mask",
    3737: "the derivative of a maximum, with an Inf elsewhere in its gradient",
    3845: "a later graph made what an eager backward passed on",
    4701: "a later graph's NaN lies in an element that is dropped",
    4781: "a graph with no probe that fired made it",
    10272: "eager code drops the Inf of a graph, and makes its own",
    20327: "eager code makes a row of NaNs, where a result that it ignores has one",
    23721: "an overflow passes through eager code into an argmax",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", HARD, ids=HARD.values())
def test_a_hard_program(seed):
    with torch._inductor.config.patch(fallback_random=True):
        assert list(judge(program_of(seed)))[-1].startswith("blamed exactly")


@pytest.mark.filterwarnings("ignore")
def test_no_miss_no_false_alarm_and_no_untrue_row():
    tally, failures = collections.Counter(), []
    for done, seed in enumerate(range(SEED, SEED + COUNT), start=1):
        program = program_of(seed)
        try:
            # Inductor then draws the oracle's dropout masks.
            with torch._inductor.config.patch(fallback_random=True):
                tally.update(judge(program))
        except Exception:
            failures.append(seed)
            print(f"\n{seed}: {program!r}\n{program.source}{traceback.format_exc(-1)}", flush=True)
        if done % 100 == 0 or done == COUNT:
            print(f"{done} programs, {len(failures)} failed; steps: {dict(tally)}", flush=True)
    assert not failures
    assert tally["quiet"]
    assert tally["blamed exactly"]
    assert tally["blamed exactly, in eager code"]
