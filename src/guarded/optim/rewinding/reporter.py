"""Tell of each rewind, and write the last good state of a run that is given up."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from guarded.compiler.frames import uncompiled
from guarded.fault import Fault
from guarded.files import disk
from guarded.files.runlog.lines import path_of_rank
from guarded.health.alerts import quoted
from guarded.health.movers import MOST_NAMED, Move
from guarded.optim.decisions import Decider
from guarded.optim.evidence import Flag
from guarded.optim.keeping import Keeper
from guarded.optim.monitor import Monitor
from guarded.optim.ownership import Holdings
from guarded.optim.rewinding.options import Rewind
from guarded.optim.rewinding.reports import GivenUpError, Rewound
from guarded.optim.rewinding.rows import Action, Order
from guarded.optim.rewinding.vault import Vault
from guarded.ranks import current_rank

log = logging.getLogger("guarded")


class Reporter:
    state_dict: Callable[[], Any]  # a weak reference to that method of the protected optimizer

    def __init__(
        self, holdings: Holdings, decider: Decider, keeper: Keeper, monitor: Monitor
    ) -> None:
        self._holdings, self._decider = holdings, decider
        self._keeper, self._monitor = keeper, monitor
        self.fault: Fault | None = None  # the last, unless a step has been taken since
        self.have_weights_moved = False  # from the snapshot, before the last rewind
        self._moves: list[Move] = []
        self._last: Rewound | None = None

    def tell(self, order: Order, vault: Vault, attempt: int, factor: float, is_due: bool) -> None:
        """After the load. If the order `is_due`, all ranks are carrying it out."""
        options, gives_up = self._monitor.settings.rewind, order.action is Action.GIVE_UP
        assert options is not None
        assert order.load is not None
        if order.action in (Action.CROSS_CHECK, Action.CONFIRM):
            return
        loaded = vault.copies[order.load]
        if order.save is not None:
            sizes = loaded.norms(), vault.copies[order.save].norms()
            of_weights = self._monitor.moved_weights(loaded.steps() - 1, *sizes)
            self._moves = [*of_weights, *self._monitor.moved_first()][:MOST_NAMED]
            self.have_weights_moved = bool(of_weights)
        elif gives_up:
            self._moves = self._monitor.moved_first() or self._moves
        moved: dict[str, str] = {}
        for move in self._moves:
            moved.setdefault(move.module, str(move))
        if self.fault is not None and (module := self.fault.module):
            moved.setdefault(module, f"{quoted(module)}: step {self.fault.step} failed there")
        self._last = event = Rewound(
            order,
            step=int(self._decider.head[Flag.STEPS]),
            to=loaded.steps(),
            attempt=options.attempts if gives_up else attempt,
            rate_factor=factor,
            moved=[] if order.action is Action.FORWARD else list(moved.items()),
            saved=self._write(options, loaded.steps(), is_due) if gives_up else None,
        )
        if self._monitor.run_log is not None:
            self._monitor.run_log.rewind(event.to_dict(), str(event))
        if not gives_up:
            log.warning("%s", event)

    def error(self) -> GivenUpError:
        assert self._last is not None
        spike = Fault("optimizer", "spike", step=self._last.step, rank=current_rank())
        return GivenUpError(self.fault or spike, str(self._last))

    def _write(self, options: Rewind, step: int, is_with_all_ranks: bool) -> str | None:
        """Returns the row for the report."""
        if options.path is None:
            return None
        rank, layout = current_rank(), self._decider.layout
        if layout is not None and layout.has_copies_only and is_with_all_ranks:
            if rank != layout.members[0]:
                return f"by rank {layout.members[0]}"
            rank = 0 if len(layout.members) == dist.get_world_size() else rank
        models = self._monitor.settings.model, self._keeper.state.main_model()
        model = next((m for m in models if m is not None), None)
        model = nn.ParameterList(self._holdings.parameters) if model is None else model
        path = path_of_rank(str(options.path), rank)
        try:
            state = {
                "model": uncompiled(model).state_dict(),
                "optimizer": self.state_dict()(),
                "also": [
                    t.detach() if isinstance(t, Tensor) else t.state_dict() for t in options.also
                ],
                "step": step,
            }
            with disk.replacing(Path(path)) as file:
                torch.save(state, file)
        except Exception as error:  # it must not hide why the run has ended
            return f"nowhere, since {path} could not be written: {error}"
        return path
