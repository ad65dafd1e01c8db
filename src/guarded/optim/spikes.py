"""The spike rule: whether a finite gradient norm is far outside the run's recent ones.

Like the rest of `rule.py`, it is a function of tensors that the host never reads. A step only
compares its norm with a limit. The medians behind the limit are taken again every few steps.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.optim.sharing import constant
from guarded.passes.readings import widest_dtype

PERIOD = 8  # steps from one limit to the next

_MOST_STEPS = 65536  # in a window
_ENOUGH_NORMS, _FEWEST_NORMS = 32, 8
_WITHOUT_A_SPREAD = 100.0  # until the spread is known, a spike is this many times the common norm
_AFTER_CLIPPING = 1000.0  # the same, for a norm of which only the clipped size is known
_NO_LIMIT = 1e38  # finite, so that a healthy step's row is
_COMMON = 0.2  # a norm that this share of steps reach is usual, as that of one task among four
_PERIODS = range(6, 513)  # at which large steps may recur; more frequent ones count as common
_ABOVE_ITS_TURNS = 2.0  # a recurring step's limit is the usual one times its earlier size and this
_SIGMAS_IN_A_CHANGE = 0.954  # the median distance between two draws from a normal distribution


@dataclasses.dataclass(frozen=True)
class Spikes:
    """When `protect` takes a finite step for a spike, and skips it.

    Args:
        window: how many recent steps say what gradient norm is usual, and how much it varies.
        threshold: a spike's norm is this many standard deviations above the usual one, in logs.
        min_ratio: it is also this many times the usual norm, however steady the run is.
        patience: how many spikes in a row are skipped. The next is taken as the new level.
        warmup: no spike is skipped in this many first steps. By default 32, or half the window
            if that is less.

    >>> weight = torch.nn.Parameter(torch.zeros(1))
    >>> optimizer = guarded.protect(torch.optim.SGD([weight]), spikes=guarded.Spikes(window=16))
    >>> for size in [1.0] * 20 + [50.0]:
    ...     weight.grad = torch.tensor([size])
    ...     optimizer.step()
    >>> optimizer.last_fault.kind, optimizer.stats.skipped
    ('spike', 1)
    """

    __module__ = "guarded"

    window: int = 128
    threshold: float = 6.0
    min_ratio: float = 2.0
    patience: int = 4
    warmup: int | None = None

    def __post_init__(self) -> None:
        require_whole("window", self.window, 4, _MOST_STEPS)
        require_whole("patience", self.patience, 1, _MOST_STEPS)
        if self.warmup is not None:
            require_whole("warmup", self.warmup, 0, 2**53)
        for name, least in (("threshold", 0), ("min_ratio", 1)):
            value = getattr(self, name)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (is_number and least < value < math.inf):
                raise ValueError(f"{name} must be a finite number above {least}, not {value!r}")


def require_whole(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


class SpikeHistory(NamedTuple):
    """What the rule carries from step to step. All tensors but `norms` are vectors of one."""

    norms: Tensor  # oldest first, skipped steps too; 0 or NaN where a step had no finite norm
    limit: Tensor  # above which a norm is a spike
    level: Tensor  # the usual norm
    spread: Tensor  # the standard deviation of its logarithm
    above: Tensor  # steps in a row that were above the limit, whether skipped or not
    limits: Sequence[Tensor]  # for each step until the next renewal; higher if a large one is due


FIGURES = SpikeHistory._fields[1:-1]  # a step's row ends with them


class SpikeRule:
    def __init__(self, options: Spikes, skipping: list[bool], device: torch.device) -> None:
        """`skipping` says which of a step's flags a spike raises."""
        self.options = options
        self._enough = min(_ENOUGH_NORMS, options.window // 2)
        self._warmup = self._enough if options.warmup is None else options.warmup
        self._enough = max(2, min(self._enough, self._warmup))
        self._recent = 2 * options.patience + 1  # a skipped burst is under half of these steps
        longest = max(options.window, self._recent, 3 * _PERIODS[-1])
        self._length = PERIOD * math.ceil(longest / PERIOD)
        self._device, self._dtype = device, widest_dtype(device)
        self.zero = constant([0.0], self._dtype, device)
        self._patience = constant([options.patience * s for s in skipping], self._dtype, device)
        self._turns = _earlier_turns(self._length, device)

    def judge(
        self, history: SpikeHistory, total: Tensor, steps: Tensor | None, shortness: Tensor | float
    ) -> tuple[Tensor, SpikeHistory, Sequence[Tensor]]:
        """The flags that this norm raises, the history with it, and the step's `FIGURES`.

        With `steps`, the number so far, the limit is renewed first. `shortness` multiplies it.
        """
        if steps is not None:
            history = self._renewed(history, steps)
        limit = history.limits[history.norms.shape[0] - self._length]
        if isinstance(shortness, Tensor) or shortness > 1:
            limit = (limit * shortness).clamp(max=_NO_LIMIT)
        norm = torch.addcmul(total, total, self.zero)  # Inf becomes NaN, which is above nothing
        is_above = norm > limit
        above = torch.addcmul(is_above, is_above, history.above)
        flags = is_above * (above <= self._patience)
        history = history._replace(norms=torch.cat([history.norms, norm]), above=above)
        return flags, history, (limit, history.level, history.spread, above)

    def resumed(
        self, history: SpikeHistory, usual: Tensor, max_norm: Tensor | float
    ) -> SpikeHistory:
        """With a limit for the steps until there are enough norms. `usual` is 0 if not known."""
        room = torch.where(usual > max_norm / 2, _AFTER_CLIPPING, _WITHOUT_A_SPREAD)
        limit = torch.where(usual > 0, usual * room, _NO_LIMIT).clamp(max=_NO_LIMIT)
        return history._replace(limit=limit, limits=[limit] * PERIOD)

    def is_warm(self, steps: int) -> bool:
        return steps >= self._warmup

    def is_due(self, history: SpikeHistory) -> bool:
        """Whether to renew the limit, which also cuts the norms back to the window."""
        return history.norms.shape[0] >= self._length + PERIOD

    def _renewed(self, history: SpikeHistory, steps: Tensor) -> SpikeHistory:
        options, norms = self.options, history.norms[-self._length :]
        norms = norms.masked_fill(norms != norms, 0)
        window = norms[-options.window :]
        middle, count = _ranked(window, window > 0, 0.5)
        # The median of the last few steps follows a rise long before that of the window does.
        level = torch.maximum(middle, norms[-self._recent :].sort().values[options.patience])
        # From changes, since distances from the median would take a trend or a new level for noise.
        lag = min(PERIOD, self._enough // 2)
        changes = (window[lag:] / window[:-lag]).log().abs()
        spread = _ranked(changes, changes < math.inf, 0.5)[0] / _SIGMAS_IN_A_CHANGE
        common = torch.maximum(level, _ranked(window, window > 0, _COMMON)[0])
        limit = torch.maximum(
            level * (spread * options.threshold).exp(), common * options.min_ratio
        )
        # Where most steps have no gradient, as under a hinge loss, the spread is not known.
        limit = torch.maximum(limit, (count < self._enough) * common * _WITHOUT_A_SPREAD)
        is_early = (count < min(self._enough, _FEWEST_NORMS)) | (steps < self._warmup)
        # On a lazy device `where` would force an evaluation.
        limit = limit.masked_fill(is_early, 0) + history.limit * is_early
        limit = limit.clamp(max=_NO_LIMIT)
        return SpikeHistory(
            norms, limit, level, spread, history.above, self._limits(norms, limit, level)
        )

    def _limits(self, norms: Tensor, limit: Tensor, level: Tensor) -> Sequence[Tensor]:
        """A large step is due if, at some period, three of its last four turns stood out."""
        stretches = norms.view(-1, PERIOD)
        around = stretches.sort(1).values[:, PERIOD // 2, None]
        sizes = (stretches / torch.maximum(around, level).clamp(min=1e-30)).view(-1)
        turns = torch.cat([sizes, self.zero]).index_select(0, self._turns)
        turns = turns.view(PERIOD, -1, 4).sort(2).values
        # A turn stands out if it is half way to the limit, in logs. So a recurring step counts
        # even if it passes the limit only now and then.
        is_regular = turns[:, :, 1] * turns[:, :, 1] * level > limit
        due = (turns[:, :, 2] * is_regular).max(1).values * _ABOVE_ITS_TURNS
        limits = (limit * due.clamp(min=1)).clamp(max=_NO_LIMIT)
        return [limits[at : at + 1] for at in range(PERIOD)]  # a lazy device has no `split`

    def loaded(self, saved: dict[str, Any] | None, steps: int = 0) -> SpikeHistory:
        """From what `to_save` returned, maybe with other options, or else empty after `steps`."""
        if saved is None:  # timed so that a limit is due at the end of the warm-up
            saved = {**dict.fromkeys(FIGURES, 0), "limit": _NO_LIMIT}
            saved.update(norms=[], since=min(0, steps - self._warmup) % PERIOD)
        length = self._length + min(int(saved["since"]), PERIOD)
        parts = ([0.0] * length + saved["norms"])[-length:], *([saved[name]] for name in FIGURES)
        norms, limit, level, spread, above = (constant(p, self._dtype, self._device) for p in parts)
        limits = self._limits(norms[: self._length], limit, level)
        return SpikeHistory(norms, limit, level, spread, above, limits)

    def to_save(self, history: SpikeHistory) -> dict[str, Any]:
        """Plain numbers, whose shapes a distributed checkpoint does not have to know. It waits."""
        norms, *figures = (part.cpu().tolist() for part in history[:-1])
        first = next((i for i, norm in enumerate(norms) if norm > 0), len(norms) - 1)
        return {
            "norms": [norm if norm > 0 else 0.0 for norm in norms[first:]],
            "since": len(norms) - self._length,  # steps, since the limit was renewed
            **{name: value for name, [value] in zip(FIGURES, figures, strict=True)},
        }


def _earlier_turns(length: int, device: torch.device) -> Tensor:
    """For each of the next steps and each period, the places of four earlier turns in the norms.

    For a turn that is still to come the one before stands in. One that is too old is at `length`.
    """
    ahead = torch.arange(PERIOD, device="cpu")[:, None, None]
    periods = torch.tensor(_PERIODS, device="cpu")[:, None]
    back = torch.maximum(torch.arange(1, 5, device="cpu"), ahead // periods + 1) * periods
    places = length + ahead - back
    return constant(places.masked_fill(places < 0, length).flatten().tolist(), torch.long, device)


def require_saved(saved: Any) -> None:
    fits = isinstance(saved, dict) and isinstance(saved.get("norms"), list)
    numbers = [*map(saved.get, ("since", *FIGURES)), *saved["norms"]] if fits else [None]
    if not all(isinstance(n, int | float) and 0 <= n < math.inf for n in numbers):
        raise ValueError(f"the history of spikes in this state_dict is damaged: {saved!r:.200}")


def _ranked(values: Tensor, known: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The value that this share of the `known` ones exceeds, and their number. None is negative.

    torch's `nanmedian` either makes the host wait or is refused in deterministic mode.
    """
    count = known.sum(0, keepdim=True)
    descending = values.masked_fill(known == 0, 0).sort(descending=True).values
    return descending.gather(0, (count * share).long()), count
