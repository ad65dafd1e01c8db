"""The names in a model, which are all that blame needs of it."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from guarded.blame import names
from guarded.files.faults.tensors import TensorTable
from guarded.records.record import Record


class Outline(nn.Module):
    """Lists the saved tensors and the calling modules under the names that the model gave them."""

    def __init__(self, entry: dict[str, Any], tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.state = [(str(name), tensors[number]) for name, number in entry["state"]]
        self.callers = [(name, type(kind, (nn.Module,), {})()) for name, kind in entry["callers"]]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return (pair for pair in self.state if isinstance(pair[1], nn.Parameter))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return (pair for pair in self.state if not isinstance(pair[1], nn.Parameter))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        return (pair for pair in self.callers if pair[0] is not None)


def callers_of(runs: Sequence[Record]) -> list[nn.Module]:
    modules = (names.module_at(run.module) for run in runs)
    return list({id(module): module for module in modules if module is not None}.values())


def encode(runs: Sequence[Record], tensors: TensorTable) -> dict[str, Any]:
    """Call this last: it names the tensors that are in the table by then."""
    roots = {id(root): root for run in runs for root in names.roots(run)}.values()
    numbered = ((name, tensors.find(tensor)) for name, tensor in names.state_of(roots))
    return {
        "state": [[name, number] for name, number in numbered if number is not None],
        "callers": [[names.of_module(m, roots), type(m).__name__] for m in callers_of(runs)],
    }
