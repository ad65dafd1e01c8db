"""Run the Python of an optimizer's step with no arithmetic, and note what it does to each weight.

This happens in every step, so no option, attribute or global can go stale. It is cheap because an
instruction is worked out only once: the traces of all weights of one form share a tree, and a step
only walks down it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from guarded.compiler import private
from guarded.optim.traced import operators, recipes
from guarded.optim.traced.operators import Effect, Meaning, Untraceable
from guarded.optim.traced.recipes import (
    GRADIENT,
    Hyperparameter,
    Instruction,
    Recipe,
    TensorForm,
    ValueAt,
)

_MOST_RECIPES = 8  # for one form of weight; past it, some constant changes from step to step
_LONGEST_FLAT = 2**31 - 2**20  # a kernel for any length counts in 32 bits
_GRAD, _DATA = operators.getter_of("grad"), operators.getter_of("data")
_CAPTURABLE = torch.device("cuda")


class Tree:
    """All that steps have done to weights whose tensors have these forms."""

    def __init__(self, device: torch.device, counts: frozenset[int], *forms: Any) -> None:
        self.device, self.forms = device, tuple(TensorForm(tuple(s), *rest) for s, *rest in forms)
        blanks = tuple(private.without_memory(*form) for form in self.forms)
        if any(blank.is_complex() for blank in blanks):
            raise Untraceable("its weights are complex")
        if any(0 in blank.squeeze().stride() for blank in blanks if blank.numel()):
            raise Untraceable("the elements of a gradient share memory")
        self.root, self.recipes = Trace(self, (), blanks, 0, counts), 0
        weight, self.flat_forms = blanks[0], None
        is_alike = all(is_laid_out_alike(blank, weight) for blank in blanks if blank.dim())
        if is_alike and weight.dim() and weight.numel() < _LONGEST_FLAT:
            self.flat_forms = tuple(
                TensorForm(None, (1,), form.dtype) if form.shape else form for form in self.forms
            )


def is_laid_out_alike(tensor: Tensor, weight: Tensor) -> bool:
    """Whether one walk through the memory of both meets each element, and the same in both."""
    if tensor.shape != weight.shape:
        return False
    filled = 1
    for stride, other, size in sorted(
        zip(weight.stride(), tensor.stride(), weight.shape, strict=True)
    ):
        if size > 1 and not stride == other == filled:
            return False
        filled *= max(size, 1)
    return True


def _is_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


@dataclasses.dataclass(eq=False)
class Trace:
    tree: Tree
    instructions: tuple[Instruction, ...]
    blanks: tuple[Tensor, ...]  # a tensor without memory for each value
    numbers: int
    # The values that stand for Python floats of the bare step. They are computed in float64.
    counts: frozenset[int]
    longer: dict[tuple[Any, ...], "Trace"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def recipe(self) -> Recipe:
        tree = self.tree
        tree.recipes += 1
        if tree.recipes > _MOST_RECIPES:
            raise Untraceable("its operations keep changing")
        is_elementwise = all(instruction.computes_in for instruction in self.instructions)
        forms = tree.flat_forms if is_elementwise and tree.flat_forms else tree.forms
        return Recipe(tree.device, forms, self.instructions, self.numbers)

    def then(self, meaning: Meaning, keywords: Any, marks: Sequence[Any]) -> "Trace":
        """A mark is the index of a value, the type of a number, or a constant in a tuple."""
        operands: list[Any] = []
        examples, numbers = [], self.numbers
        for mark in marks:
            if isinstance(mark, int):
                operands.append(ValueAt(mark))
                examples.append(self.blanks[mark])
            elif isinstance(mark, type):
                operands.append(Hyperparameter(numbers))
                examples.append(mark(1))
                numbers += 1
            else:
                operands.append(mark[0])
                examples.append(mark[0])
        result = recipes.call(meaning, examples, keywords)  # this also checks the arguments
        result = examples[0] if meaning.in_place else result
        computes_in = None
        is_count = all(mark in self.counts for mark in marks if isinstance(mark, int))
        if meaning.effect is Effect.ELEMENTWISE:
            if is_count and not meaning.in_place and result.is_floating_point():
                result = result.double()
            is_narrow = result.is_floating_point() and result.element_size() < 4
            computes_in = torch.float32 if is_narrow else result.dtype
        elif meaning.effect is Effect.COMPARISON:
            computes_in = torch.result_type(examples[0], examples[-1])
        elif meaning.effect is Effect.CAST:
            computes_in = result.dtype
        target = operands[0].index if meaning.in_place else len(self.blanks)
        instruction = Instruction(
            meaning, tuple(operands), keywords, target, result.dtype, computes_in, not result.dim()
        )
        blanks = self.blanks if meaning.in_place else (*self.blanks, result)
        counts = self.counts | {target} if is_count and not meaning.in_place else self.counts
        return Trace(self.tree, (*self.instructions, instruction), blanks, numbers, counts)


@dataclasses.dataclass(eq=False)
class Weight:
    """One parameter in one step."""

    tensors: list[Tensor]  # itself, its gradient and its state
    trace: Trace
    numbers: list[Any] = dataclasses.field(default_factory=list)  # or 0-dim tensors on its device
    is_written_openly: bool = False  # and not only through `.data`, which autograd does not notice


class Rehearsal(TorchFunctionMode):
    """The step sees the real weights and state, but gradients and results have no memory.

    With `is_torchs` the step is one of torch's, which read their counts as Python floats. Here
    such a number stays on the device.
    """

    def __init__(self, weights: Iterable[Weight], is_torchs: bool, is_capturable: bool) -> None:
        super().__init__()
        self._is_torchs, self._is_capturable = is_torchs, is_capturable
        # By id. Each holds its tensor, so that no other takes that id.
        self._values: dict[int, tuple[Weight, int, Tensor]] = {}
        self._gradients: dict[int, Tensor] = {}
        self._failure: Exception | None = None
        for weight in weights:
            for index, tensor in enumerate(weight.tensors):
                if index == GRADIENT:
                    self._gradients[id(weight.tensors[0])] = self._blank(weight, index)
                elif id(tensor) in self._values:
                    raise Untraceable("its weights share state")
                else:
                    self._values[id(tensor)] = weight, index, tensor

    def run(self, step: Callable[[], object]) -> None:
        with self:
            step()
        if self._failure is not None:  # the step has caught it
            raise self._failure

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Exception as error:
            self._failure = self._failure or error
            raise

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        meaning = operators.MEANINGS.get(func)
        if func in operators.OF_A_PAIR and len(args) == 2 and isinstance(args[1], Tensor):
            meaning = operators.OF_A_PAIR[func]
        if meaning is not None:
            if meaning.over_lists:
                return self._for_each(meaning, args, kwargs)
            out = kwargs.pop("out", None)
            if (result := self._operate(meaning, args, kwargs)) is None:
                result = func(*args, **kwargs)
            return result if out is None else self._operate(operators.COPY, (out, result), {})
        if func in operators.QUESTIONS or func is private.set_grad_enabled:
            return func(*args, **kwargs)
        known = self._values.get(id(args[0])) if args else None
        if func == _GRAD:
            return self._gradients[id(args[0])] if known else func(*args)
        if func == _DATA and known and args[0] is known[0].tensors[0]:
            data = func(*args)
            self._values[id(data)] = known[0], 0, data
            return data
        if func in operators.SAME_MEMORY:
            return args[0]
        if func in operators.OF_THE_DEVICE:
            if self._is_capturable and func.__self__.__name__ == "device":
                return _CAPTURABLE  # torch refuses that option on a CPU
            return func(known[0].tensors[0] if known else args[0])
        if func in operators.READS:
            if known and self._is_torchs and func is Tensor.item:
                return self._operate(operators.CAST, (*args, torch.float64), {})
            if known or not args[0].is_cpu or args[0].numel() > 1:
                raise Untraceable("it reads the value of a tensor")
            return func(*args)
        raise Untraceable(f"it calls `{getattr(func, '__name__', func)}`")

    def _for_each(self, meaning: Meaning, args: Any, kwargs: dict[str, Any]) -> Any:
        if meaning.name.startswith("addc") and len(args) == 4:
            args, kwargs = args[:3], {"value": args[3]}
        length = next(len(arg) for arg in args if isinstance(arg, list | tuple))

        def spread(arg: Any) -> Sequence[Any]:
            return arg if isinstance(arg, list | tuple) else [arg] * length

        results = []
        for row in zip(*map(spread, (*args, *kwargs.values())), strict=True):
            named = dict(zip(kwargs, row[len(args) :], strict=True))
            results.append(self._operate(meaning, row[: len(args)], named))
            if results[-1] is None:
                raise Untraceable("it computes with tensors that belong to no weight")
        return tuple(results)

    def _operate(self, meaning: Meaning, args: Any, kwargs: dict[str, Any]) -> Any:
        """None if it only makes a number from others, as from a learning rate that is a tensor."""
        if meaning.effect is Effect.CAST and (known := self._values.get(id(args[0]))):
            dtype = self._dtype_of_cast(known[0], meaning, args, kwargs)
            if dtype is args[0].dtype:
                return args[0]
            meaning, args, kwargs = operators.CAST, (args[0], dtype), {}
        takes_numbers = meaning.effect in operators.TAKE_NUMBERS
        weight, marks, numbers, has_others = None, list[Any](), list[Any](), False
        for operand in (*args, *kwargs.values()):
            if (known := self._values.get(id(operand))) is not None:
                if weight is not None and weight is not known[0]:
                    raise Untraceable("it mixes the values of different weights")
                weight = known[0]
                marks.append(known[1])
            elif type(operand) is float and takes_numbers and meaning.name != "pow":
                marks.append(float)
                numbers.append(operand)
            elif isinstance(operand, Tensor):
                if operand.numel() != 1 or (meaning.in_place and not marks):
                    raise Untraceable("it computes with tensors that belong to no weight")
                has_others = True
                marks.append(float if operand.is_floating_point() else int)
                numbers.append(float(operand) if operand.is_cpu else operand)
            # A fixed exponent, as of a square, is far cheaper to compute with.
            elif (
                takes_numbers
                and isinstance(operand, Real)
                and not (meaning.name == "pow" and marks)
            ):
                marks.append(type(operand) if isinstance(operand, int) else float)
                numbers.append(float(operand))
            else:
                marks.append((tuple(operand) if isinstance(operand, list) else operand,))
        if weight is None:
            return None
        if has_others and not takes_numbers:
            raise Untraceable("it computes with tensors that belong to no weight")
        if meaning.effect is Effect.OTHER and _is_autocast(weight.trace.tree.device):
            raise Untraceable("it runs under autocast")
        weight.is_written_openly |= meaning.in_place and args[0] is weight.tensors[0]
        trace, key = weight.trace, (meaning.function, meaning.in_place, *kwargs, *marks)
        if (longer := trace.longer.get(key)) is None:
            longer = trace.longer[key] = trace.then(meaning, tuple(kwargs), marks)
        weight.trace = longer
        weight.numbers += numbers
        return args[0] if meaning.in_place else self._blank(weight, len(longer.blanks) - 1)

    def _dtype_of_cast(self, weight: Weight, meaning: Meaning, args: Any, kwargs: Any) -> Any:
        if meaning.name not in ("to", "type_as"):
            return getattr(torch, meaning.name)
        dtype = args[0].dtype
        for given in (*args[1:], *kwargs.values()):
            if isinstance(given, torch.dtype):
                dtype = given
            elif id(given) in self._values:
                dtype = given.dtype
            elif given not in (False, torch.preserve_format, weight.trace.tree.device):
                raise Untraceable("it moves or copies a tensor with `to`")
        return dtype

    def _blank(self, weight: Weight, index: int) -> Tensor:
        blank = weight.trace.blanks[index].detach()
        self._values[id(blank)] = weight, index, blank
        return blank
