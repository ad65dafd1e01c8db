"""A copy of many tensors that can be put back in place, in a number of operators that is fixed."""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from guarded.compiler import private
from guarded.devices import LAZY_DEVICES, STREAM_DEVICES, moved
from guarded.passes.readings import in_memory_order
from guarded.records.verdict import is_capturing
from guarded.runtime import capture
from guarded.state.selecting import bits_of, select_lazily

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_MOST_RECALLED = 2**20  # bytes of one dtype; each step holds them until its verdict is read

Key = TypeVar("Key", bound=Hashable)


@dataclasses.dataclass(frozen=True)
class Spoilt(Generic[Key]):
    """Whether a NaN or a +Inf has come into some tensors since they were copied."""

    flag: Tensor
    element: Tensor  # the place of one such value, if the tensors are laid end to end
    value: Tensor  # their maximum, which tells NaN from Inf
    sizes: Mapping[Key, int]

    def culprit(self) -> tuple[Key, float] | None:
        """The key of the tensor that holds that value, and `value`. This waits."""
        if self.flag:
            left = int(self.element)
            for key, size in self.sizes.items():
                if (left := left - size) < 0:
                    return key, float(self.value)
        return None


@dataclasses.dataclass(frozen=True)
class Overwritten:
    """What some tensors held before they were put back. Blame replays the step with that."""

    parts: Sequence[tuple["_Flat", Tensor]] = ()

    @contextlib.contextmanager
    def recalled(self) -> Iterator[None]:
        """Only finite values come back, since the fault has most likely made the others."""
        pairs = []
        for group, vector in self.parts:
            values = private.unflatten(vector, group.live)
            pairs += [(group.live[index], values[index]) for index in group.recalled]
        present = [tensor.clone() for tensor, _ in pairs]
        try:
            with torch.inference_mode():
                for tensor, value in pairs:
                    tensor.copy_(torch.where(value.isfinite(), value, tensor))
            yield
        finally:
            with torch.inference_mode():
                for (tensor, _), value in zip(pairs, present, strict=True):
                    tensor.copy_(value)


class _Flat:
    """Tensors of one device and dtype, whose copies lie in one vector."""

    def __init__(self, live: list[Tensor], values: list[Tensor]) -> None:
        self.live, self.device = live, live[0].device
        self.saved = torch.cat([value.reshape(-1) for value in values])
        self.copies = private.unflatten(self.saved, live)
        self.recalled: list[int] = []
        self.keys: list[Any] = []
        self.is_captured = False  # a CUDA graph has the addresses of the copies
        self._judged: list[tuple[dict[Any, int], slice, Tensor, float]] = []
        self.is_inference = any(map(Tensor.is_inference, live))

    def mark(self, keys: list[Key], judged: Mapping[Key, bool], recalled: Collection[Key]) -> None:
        """Neighbours in `keys` that are judged alike are judged by the same operators."""
        self.keys, self._judged = keys, []
        if self.saved.nbytes <= _MOST_RECALLED:
            self.recalled = [index for index, key in enumerate(keys) if key in recalled]
        first = start = 0
        pairs = zip(keys, self.live, strict=True)
        for is_strict, run in itertools.groupby(pairs, lambda pair: judged.get(pair[0])):
            sizes = {key: tensor.numel() for key, tensor in run}
            last, end = first + len(sizes), start + sum(sizes.values())
            if end > start and is_strict is not None and self.saved.dtype in FLOATS:
                most = torch.finfo(self.saved.dtype).max if is_strict else math.inf
                self._judged.append((sizes, slice(first, last), self.saved[start:end], most))
            first, start = last, end

    def serves(self, live: Mapping[Any, Tensor]) -> bool:
        """Whether each of its tensors is among these, or has given way to one of its kind."""
        pairs = zip(map(live.get, self.keys), self.copies, strict=True)
        return all(
            new is not None
            and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
            for new, old in pairs
        )

    def spoilt(self) -> Iterator[Spoilt[Any]]:
        for sizes, some, saved, most in self._judged:
            now = private.flatten(self.live[some])
            flag, element = ((saved <= most) > (now <= most)).max(0)
            yield Spoilt(flag, element, now.max(), sizes)

    def take(self) -> None:
        private.foreach_copy_(self.copies, self.live)

    def put_back(self) -> None:
        # Only in inference mode can one write to a cache that was made in that mode.
        with torch.inference_mode() if self.is_inference else contextlib.nullcontext():
            private.foreach_copy_(self.live, self.copies)

    def put_back_if(self, flag: Tensor) -> Tensor:
        now = self.now()
        torch.where(flag, self.saved, now, out=self.saved)
        self.put_back()
        return now

    def now(self) -> Tensor:
        """A copy, unless it is one tensor that is too large to be recalled."""
        vector: Tensor = private.flatten(self.live)
        is_a_view = len(self.live) == 1
        return vector.clone() if is_a_view and vector.nbytes <= _MOST_RECALLED else vector


class _OneByOne:
    """For a lazy device, which has no views, and on which a copy is only a node in a graph."""

    def __init__(self, live: list[Tensor], values: list[Tensor]) -> None:
        self.live, self.device = live, live[0].device
        self.copies = [value.clone() for value in values]

    def take(self) -> None:
        self.copies = [tensor.clone() for tensor in self.live]

    def put_back(self) -> None:
        self.put_back_if(torch.ones((), dtype=torch.bool, device=self.device))

    def put_back_if(self, flag: Tensor) -> None:
        select_lazily(self.live, self.copies, flag)
        self.take()


class _OnHost:
    """Copies in the host's memory. That is pinned, so a device fills it without a wait.

    They are kept for hundreds of steps, so this does not hold the tensors that they are of.
    """

    def __init__(self, live: list[Tensor], spare: list[Tensor | None]) -> None:
        """It writes over each `spare` copy that fits."""
        pins, self.copies = live[0].device.type in STREAM_DEVICES, list[Tensor]()
        for tensor, copy in zip(live, spare, strict=True):
            if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pins)
                if in_memory_order(tensor).is_contiguous():  # or the device would rearrange it
                    copy = copy.as_strided(tensor.shape, tensor.stride())
            self.copies.append(copy.copy_(tensor, non_blocking=pins))


class Snapshot(Generic[Key]):
    """It writes to the tensors that it is given, so pass `.data` to spare their version counters.

    No method for a skip makes the host wait, and one that was interrupted can be called again.
    """

    def __init__(
        self,
        tensors: Mapping[Key, Tensor],
        earlier: "Snapshot[Key] | None" = None,
        fresh: Collection[Key] = (),
        judged: Mapping[Key, bool] | None = None,
        recalled: Collection[Key] = (),
        on_host: bool = False,
    ) -> None:
        """The copies of an `earlier` one are kept in place of the present values, unless `fresh`.
        `spoilt` looks at the `judged` tensors for a NaN, and for a +Inf too where that says True.
        `Overwritten` holds the `recalled` ones.

        One `on_host` takes no memory on a device, and takes over that of the `earlier` one for the
        present values. It goes back only through `put_back_in`."""
        live, values = {key: _plain(tensor) for key, tensor in tensors.items()}, {}
        self._groups: list[_Flat | _OneByOne] = []
        self._flat: list[_Flat] = []
        self._places: dict[Key, tuple[Any, int]] = {}
        if earlier is not None:
            values = {k: earlier.copy_of(k) for k in live if k in earlier and k not in fresh}
            self._share_captured(earlier, live, fresh)
        kinds, judged = defaultdict(list), judged or {}
        for shared in self._flat:
            shared.mark(shared.keys, judged, recalled)
        for key in sorted(live, key=lambda key: judged.get(key, 2)):  # so `mark` finds few runs
            if key not in self:
                kinds[live[key].device, live[key].dtype].append(key)
        if kinds and is_capturing():  # each replay would start from these copies again
            raise capture.needs_warm_up()
        for (device, _), keys in kinds.items():
            if on_host:
                copies = _OnHost([live[key] for key in keys], list(map(values.get, keys)))
                self._places.update((key, (copies, index)) for index, key in enumerate(keys))
                continue
            kind = _OneByOne if device.type in LAZY_DEVICES else _Flat
            with torch.inference_mode(False):
                group = kind([live[k] for k in keys], [values.get(k, live[k]) for k in keys])
            self._groups.append(group)
            self._places.update((key, (group, index)) for index, key in enumerate(keys))
            if isinstance(group, _Flat):
                group.mark(keys, judged, recalled)
                self._flat.append(group)

    def _share_captured(
        self, earlier: "Snapshot[Key]", live: Mapping[Key, Tensor], fresh: Collection[Key]
    ) -> None:
        """Replays and other steps must go back to the same copies, or one would undo the other."""
        earlier._note_capture()
        for group in earlier._flat:
            if group.is_captured and group.serves(live):
                self._groups.append(group)
                self._flat.append(group)
                for index, key in enumerate(group.keys):
                    self._places[key] = group, index
                    self.replace(key, live[key])
        if renewed := list(filter(self.__contains__, fresh)):
            self.take(renewed)

    def _note_capture(self) -> None:
        """A graph keeps addresses, and may be replayed long after this snapshot is gone."""
        if self._flat and is_capturing():
            capture.hold_forever(self.memory())
            for group in self._flat:
                group.is_captured = True

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def copy_of(self, key: Key) -> Tensor:
        group, index = self._places[key]
        return group.copies[index]  # type: ignore[no-any-return]

    def nbytes(self) -> int:
        return sum(self.copy_of(key).nbytes for key in self._places)

    def memory(self) -> list[Tensor]:
        """All that its operators read or write."""
        return [tensor for group in self._groups for tensor in (*group.live, *group.copies)]

    def replace(self, key: Key, tensor: Tensor, from_the_copy: bool = False) -> None:
        """A tensor of the same shape, dtype and device has taken the place of the one at `key`."""
        group, index = self._places[key]
        if from_the_copy:
            _plain(tensor).copy_(group.copies[index])
        if isinstance(group, _Flat):
            group.is_inference |= tensor.is_inference()
        group.live[index] = _plain(tensor)

    def take(self, keys: Iterable[Key] | None = None) -> None:
        """Copy the present values, of all tensors or of some."""
        self._note_capture()
        if keys is None:
            for group in self._groups:
                group.take()
            return
        chosen = defaultdict(list)
        for group, index in map(self._places.__getitem__, keys):
            chosen[group].append(index)
        for group, some in chosen.items():
            private.foreach_copy_([group.copies[i] for i in some], [group.live[i] for i in some])

    def put_back(self) -> Overwritten:
        parts = [(g, g.now()) for g in self._flat if g.recalled]
        for group in self._groups:
            group.put_back()
        return Overwritten(parts)

    def put_back_in(self, tensors: Mapping[Key, Tensor]) -> None:
        """Into those of these that still have the shape of their copy. This may wait."""
        with torch.inference_mode():
            for key in filter(self.__contains__, tensors):
                tensor, copy = _plain(tensors[key]), self.copy_of(key)
                if tensor.shape == copy.shape:
                    tensor.copy_(copy)

    def put_back_if(self, flag: Tensor) -> Overwritten:
        """Put the copies back if the 0-dim `flag` is not 0, and else take new ones.

        Tensors on the host cannot follow a flag on an accelerator, so they are only copied.
        """
        self._note_capture()
        flag, parts = flag != 0, []
        for group in self._groups:
            if group.device.type == "cpu" and not flag.is_cpu:
                group.take()
                continue
            now = group.put_back_if(moved(flag, group.device))
            if now is not None and isinstance(group, _Flat) and group.recalled:
                parts.append((group, now))
        return Overwritten(parts)

    def has_changed_on_the_host(self, device: torch.device) -> bool:
        """Whether a floating-point tensor on the CPU has changed, if `device` is an accelerator."""
        for group in self._flat:
            if group.saved.is_cpu and group.saved.dtype in FLOATS and device.type != "cpu":
                now = private.flatten(group.live)
                if not torch.equal(bits_of(group.saved), bits_of(now)):
                    return True
        return False

    def spoilt(self, device: torch.device) -> list[Spoilt[Key]]:
        """For the judged tensors on devices of this type."""
        return [one for g in self._flat if g.device.type == device.type for one in g.spoilt()]


def _plain(tensor: Tensor) -> Tensor:
    """Few operators take the rarer dtypes, so those are copied as integers."""
    return tensor if tensor.dtype in FLOATS else bits_of(tensor)
