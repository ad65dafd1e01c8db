"""All the slots of some models, and a quick way to see that none has been assigned to."""

import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from guarded.blame import names
from guarded.compiler import private
from guarded.passes.readings import stored
from guarded.state.slots import ABSENT, Slot, address_of, bytes_of, can_be_copied

_PLACEHOLDERS = (type(None), int, float)  # what an attribute holds before its first tensor
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Inventory:
    def __init__(
        self,
        models: Iterable[tuple[nn.Module, str]],
        earlier: "Inventory | None" = None,
        in_a_forward: bool = False,
    ) -> None:
        """`models` each come with a prefix for the names in them. The slots of `earlier` are kept.

        In a forward, FSDP has put other parameters in a model, so no new one is listed then.
        """
        # By id, since the hash of a module may change, as that of a metric does with its state.
        self.modules: dict[int, nn.Module] = {}
        self._slots: dict[int, list[Slot]] = {}
        before = {} if earlier is None else earlier._slots
        for model, prefix in models:
            for path, module in model.named_modules(prefix=prefix, remove_duplicate=False):
                if (key := id(module)) not in self.modules:
                    self.modules[key] = module
                    self._slots[key] = list(_slots_of(module, path, before.get(key), in_a_forward))
        modules = self.modules.values()
        self.slots = [slot for slots in self._slots.values() for slot in slots]
        self._tables = [table for module in modules for table in private.tables_of(module)]
        tables = map(private.children_of, modules)
        self._child_places = _Places((table, name) for table in tables for name, _ in table.items())
        self._children, self._sizes = self._child_places.read(), list(map(len, self._tables))

        every = (p for module in modules for p in module.parameters(recurse=False))
        weights = [stored(p) for p in every if p.requires_grad and not nn.parameter.is_lazy(p)]
        self.trained_bytes = sum(map(bytes_of, weights))
        self._trained_memory = {private.storage_key(w) for w in weights if address_of(w)}
        self.sort()

    def of(self, modules: Iterable[nn.Module]) -> list[Slot]:
        return [slot for module in modules for slot in self._slots.get(id(module), ())]

    def trained_by(self, ids: Collection[int]) -> dict[int, bool | None]:
        """By a module's id, whether any of its weights is among these. A module with no trained
        weight gets the answer of the one around it, or None if that has no such weight either."""
        found: dict[int, bool | None] = {}
        children = {k: [*map(id, m.children())] for k, m in self.modules.items()}
        for key, module in reversed(self.modules.items()):
            own = module.parameters(recurse=False)
            votes = [id(p) in ids for p in own if p.requires_grad or id(p) in ids]
            votes += [vote for vote in map(found.get, children[key]) if vote is not None]
            found[key] = any(votes) if votes else None
        for key, inner in children.items():
            found.update({child: found[key] for child in inner if found.get(child) is None})
        return found

    def sort(self) -> None:
        """Call it when slots have taken values of other kinds."""
        for slot in self.slots:
            is_view = slot.address and private.storage_key(slot.value) in self._trained_memory
            if (is_view and not slot.is_parameter()) or (slot.is_state and _is_recomputed(slot)):
                slot.leave_out()
        # A parameter that trains is not copied, but a forward may put a new one in its place.
        is_plain = {slot: type(slot.value) is nn.Parameter for slot in self.slots}
        slots = [s for s in self.slots if not s.is_left_out and (is_plain[s] or not s.is_trained)]
        self.unsettled = [slot for slot in self.slots if slot.last_shape is not None]
        self.tensors = [slot for slot in slots if slot.is_state or is_plain[slot]]
        # These hold nothing that could be copied, but they may later.
        self._vacant = [slot for slot in slots if not (slot.is_state or is_plain[slot])]
        self._tensor_places = _Places((slot.table, slot.name) for slot in self.tensors)
        self._vacant_places = _Places((slot.table, slot.name) for slot in self._vacant)
        self._types = [slot.type for slot in self._vacant]
        self._frozen = [s.value for s in self.tensors if s.is_state and s.is_parameter()]
        self._how_frozen = list(map(_is_frozen, self._frozen))
        self.note_tensors()

    def note_tensors(self) -> None:
        """Call it when slots have taken other tensors of the same kind."""
        self._values = [slot.value for slot in self.tensors]
        self._plain = [slot.value for slot in self.tensors if slot.address is not None]
        self._addresses = [slot.address for slot in self.tensors if slot.address is not None]

    def holds_the_same_tensors(self) -> bool:
        return (
            all(map(operator.is_, self._tensor_places.read(), self._values))
            and list(map(Tensor.data_ptr, self._plain)) == self._addresses
        )

    def is_out_of_date(self) -> bool:
        """Whether a model has gained or lost a place for a tensor."""
        types = list(map(type, self._vacant_places.read()))
        if types != self._types:
            pairs = zip(types, self._types, strict=True)
            if any(new is not old and issubclass(new, Tensor) for new, old in pairs):
                return True
            self._types = types
        return (
            list(map(len, self._tables)) != self._sizes
            or not all(map(operator.is_, self._child_places.read(), self._children))
            or list(map(_is_frozen, self._frozen)) != self._how_frozen
        )

    def new_tensors(self) -> list[Slot]:
        """The slots that hold a tensor now, and held none that could be copied."""
        return [slot for slot in self._vacant if can_be_copied(slot.now())]


class _Places:
    def __init__(self, places: Iterable[tuple[Any, str]]) -> None:
        self._places = list(places)
        self._tables = [table for table, _ in self._places]
        self._names = [name for _, name in self._places]

    def read(self) -> list[Any]:
        try:
            return list(map(operator.getitem, self._tables, self._names))
        except KeyError:
            return [table[name] if name in table else ABSENT for table, name in self._places]  # noqa: SIM401


def _is_frozen(parameter: Tensor) -> bool:
    """Some loops turn `requires_grad` on only for the backward."""
    return not parameter.requires_grad and parameter.grad is None


def _is_recomputed(slot: Slot) -> bool:
    """By each forward, as a weight is under pruning or `weight_norm`."""
    parameters = private.parameters_of(slot.module)
    return (
        any(slot.name + suffix in parameters for suffix in ("_orig", "_v")) and not slot.is_buffer
    )


def _slots_of(
    module: nn.Module, path: str, before: list[Slot] | None, in_a_forward: bool
) -> Iterator[Slot]:
    known = {slot.name: slot for slot in before or ()}
    buffers, parameters = private.buffers_of(module), private.parameters_of(module)
    attributes = [
        name
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
        and (isinstance(value, Tensor) or type(value) in _PLACEHOLDERS)
    ]
    weights = [name for name, _ in parameters.items() if name in known or not in_a_forward]
    for table, some in (
        (buffers, buffers.keys()),
        (parameters, weights),
        (vars(module), attributes),
    ):
        for name in some:
            slot = known.get(name)
            if slot is None or slot.table is not table:
                slot = Slot(module, table, name)
                slot.hold(table[name] if before is None else ABSENT)
            slot.path = names.plain(f"{path}.{name}").lstrip(".")
            yield slot
