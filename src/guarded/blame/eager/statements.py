"""Where the user's own loop makes a value: a guess from its source and its variables.

That code cannot be run again, and without gradients it leaves no autograd nodes either.
"""

import ast
import functools
import linecache
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from guarded.blame import marks
from guarded.blame.eager.stretch import callers, may_be_a_loss
from guarded.compiler import frames
from guarded.records.outputs import tensors_in
from guarded.records.program import Place

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class _Statement(NamedTuple):
    lines: range
    writes: set[str]
    reads: set[str]


class Feedback(NamedTuple):
    """The lines of a loop that make a call's next argument from its result, as in a sampler."""

    lines: list[Place]
    has_turned: bool  # the result of the call before is still there, and finite


def feedback() -> Feedback | None:
    """Of the call that is under way, if that cycle holds a bad value and takes none in."""
    for frame in callers():
        loops = _loops_around(frame)
        body = list(_statements(loops[-1].body)) if loops else []
        if (call := next((s for s in body if frame.f_lineno in s.lines), None)) is None:
            continue
        from_result = _reachable(call, body, lambda a, b: a.writes & b.reads)
        to_argument = _reachable(call, body, lambda a, b: a.reads & b.writes)
        cycle = [s for s in body if s in from_result and s in to_argument]
        variables = frames.variables_of(frame)
        made = set[str]().union(*(s.writes for s in cycle))
        bad = {name for s in cycle for name in s.reads if _worst(variables.get(name))}
        if bad and bad <= made:
            results = [variables[name] for name in call.writes - call.reads if name in variables]
            lines = [s.lines.start for s in cycle if s is not call] or [call.lines.start]
            has_turned = bool(results) and not _worst(results)
            return Feedback([(frame.f_code.co_filename, line) for line in lines], has_turned)
    return None


def likeliest_line() -> tuple[Place, str] | None:
    """Where a variable was assigned that is not finite, or else the loss. Also says which."""
    for frame in callers():
        variables, nodes = frames.variables_of(frame), _tree(frame)
        inside = [s for s in nodes if isinstance(s, _SCOPES) and frame.f_lineno in _lines(s)]
        scope: Any = inside[-1] if inside else nodes[0]
        done = [s for s in _statements(scope.body) if s.lines.start <= frame.f_lineno]
        lines = {name: s.lines.start for s in done for name in s.writes if name in variables}
        codes = {name: _worst(variables[name]) for name in lines}
        losses = [name for name in lines if may_be_a_loss(variables[name])]
        if any(codes.values()):
            name = min(lines, key=lambda name: (-codes[name], lines[name]))
            what = "a NaN" if codes[name] == marks.NAN else "an Inf"
            return (frame.f_code.co_filename, lines[name]), f"`{name}` is the first to hold {what}"
        if losses:
            name = max(losses, key=lines.__getitem__)
            return (frame.f_code.co_filename, lines[name]), f"the code that leads to `{name}`"
    return None


def lines_of_the_loop(frame: FrameType) -> range | None:
    """Of the body of the outermost one in which the frame stands."""
    loops = _loops_around(frame)
    return range(loops[0].body[0].lineno, _lines(loops[0]).stop) if loops else None


def _loops_around(frame: FrameType) -> list[ast.For | ast.While]:
    loops = (node for node in _tree(frame) if isinstance(node, ast.For | ast.While))
    return [loop for loop in loops if frame.f_lineno in _lines(loop)]


def _tree(frame: FrameType) -> list[ast.AST]:
    """The nodes of a frame's file, each before those within it."""
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename)))


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:  # it has been edited since, or is a notebook's cell
        return [ast.parse("")]


def _lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def _statements(body: Sequence[ast.AST]) -> Iterator[_Statement]:
    """The assignments of one scope, in order. A `for` counts as one, without its body."""
    for node in body:
        if isinstance(node, ast.For):
            yield _Statement(_lines(node.iter), _names(node.target), _names(node.iter))
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            writes = set().union(*map(_names, targets))
            reads = _names(node if isinstance(node, ast.AugAssign) else node.value)
            yield _Statement(_lines(node), writes, reads)
        elif not isinstance(node, _SCOPES | ast.expr):
            yield from _statements(list(ast.iter_child_nodes(node)))


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)} - {"self"}


def _reachable(start: _Statement, body: list[_Statement], leads: Any) -> list[_Statement]:
    found = [other for other in body if leads(start, other)]
    for statement in found:
        found += [other for other in body if other not in found and leads(statement, other)]
    return found


def _worst(value: Any) -> int:
    """NAN, INF or FINITE, of the plain tensors in a variable. A mask counts as finite."""
    plain = (tensor for tensor in tensors_in([value]) if type(tensor) is Tensor)
    coded = ((tensor, marks.codes_of(tensor.detach())) for tensor in plain if not tensor.is_meta)
    bad = ((tensor, codes) for tensor, codes in coded if codes is not None)
    worst = (int(codes.max()) for t, codes in bad if codes.min() or not marks.is_mask_like(t))
    return max(worst, default=marks.FINITE)
