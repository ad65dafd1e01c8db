"""Open a fault file, and replay it."""

import contextlib
import dataclasses
import functools
import linecache
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from guarded.blame import advice, faults
from guarded.blame.finding import Culprit, describe
from guarded.fault import Fault
from guarded.files.faults import container, culprits, records
from guarded.files.faults.operators import Recorded
from guarded.files.faults.tensors import read_tensor


class NotReproduced(RuntimeError):
    """Says why a saved fault could not be seen again."""


@dataclasses.dataclass(frozen=True, eq=False)
class SavedFault:
    """What `load_fault` returns. `fault` is the fault as the training run reported it."""

    fault: Fault
    _record: records.Saved | Culprit | str = dataclasses.field(repr=False)  # str: why it is absent
    _torch: str = dataclasses.field(repr=False)
    _path: str = dataclasses.field(default="the file", repr=False)

    def replay(self) -> Fault:
        """Run the saved graphs on the CPU and blame anew. RuntimeError if the fault stays away."""
        return self._replayed[0]

    def inputs(self) -> dict[str, Tensor]:
        """The tensors that the culprit was given, by the names that the report uses.

        For a backward fault, these are the inputs of the forward operator.
        """
        named: dict[str, Tensor] = {}
        for name, value in self._replayed[1]:
            while name in named:
                name += "'"
            named[name] = value.detach().clone()
        return named

    @functools.cached_property
    def _replayed(self) -> tuple[Fault, list[tuple[str, Tensor]]]:
        if isinstance(self._record, str):
            raise NotReproduced(f"the file holds only the report: {self._record}")
        if isinstance(self._record, Culprit):
            with container.as_damage(self._path):
                recurs = culprits.recurs(self._record)
            if not recurs:
                raise NotReproduced(f"the saved fault did not recur: `{self.fault.op}` is finite")
            return self.fault, list(self._record.inputs)
        entry, (run, probe, _) = self._record.entry, self._record.sink
        with torch.device("cpu"), _source_as_it_was(self.fault), container.as_damage(self._path):
            origin = faults.find_origin(entry, run, probe)
            if origin.replays:
                found = faults.finding_of(origin, entry, run, faults.reached_by(entry, run, probe))
        if not origin.replays:
            saved_by = "" if self._torch == torch.__version__ else f" (torch {self._torch})"
            raise NotReproduced(f"the saved fault{saved_by} did not recur: {origin.caveat}")
        if found.phase == self.fault.phase == "outside":  # eager code is not in the file
            return self.fault, list(origin.inputs)
        if isinstance(origin.sites[0].node.target, Recorded):
            note = "the results of this operator were stored in the file, not computed again"
            found = dataclasses.replace(found, note=note)
        # The run replayed with weights that a later step had updated, and the file holds those.
        if "replayed" in dict(self.fault.details):
            found = dataclasses.replace(found, seen=advice.as_replayed(found.seen))
        fields = "step", "microbatch", "rank", "source_lines", "samples"
        kept = {name: getattr(self.fault, name) for name in fields}
        return dataclasses.replace(describe(found), **kept), list(origin.inputs)


def load_fault(path: str | os.PathLike[str]) -> SavedFault:
    """Open a file that the option `fault_dir` wrote. No code in the file is run.

    The result has `.fault`, as it was reported; `.replay()`, which finds the fault again on the
    CPU; and `.inputs()`, the tensors that the culprit was given. Raises ValueError for a file
    that is truncated, damaged, foreign, or from a newer guarded.

    >>> import pathlib, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> backend = guarded.backend(inner="aot_eager", fault_dir=folder.name, on_fault=id)
    >>> _ = torch.compile(lambda x: (x - 2).log(), backend=backend)(torch.tensor([1.0, 3.0]))
    >>> saved = guarded.load_fault(next(pathlib.Path(folder.name).iterdir()))
    >>> saved.replay().op, *saved.inputs().values()
    ('log', tensor([-1.,  1.]))
    >>> folder.cleanup()
    """
    return open_fault(path, lambda done, total: None)


def open_fault(path: str | os.PathLike[str], progress: Callable[[int, int], None]) -> SavedFault:
    with container.opened(os.fspath(path)) as (manifest, archive):
        fault = _decode_fault(manifest)
        if "record" not in manifest and "culprit" not in manifest:
            return SavedFault(fault, str(manifest["not_replayable"]), str(manifest["torch"]))
        tensors = []
        for entry in manifest["tensors"]:
            tensors.append(read_tensor(entry, archive))
            progress(len(tensors), len(manifest["tensors"]))
        record = (
            records.decode(manifest["record"], tensors)
            if "record" in manifest
            else culprits.decode(manifest["culprit"], tensors)
        )
        return SavedFault(fault, record, str(manifest["torch"]), os.fspath(path))


def _decode_fault(manifest: dict[str, Any]) -> Fault:
    known = {field.name for field in dataclasses.fields(Fault)}
    fields = {**manifest["fault"], "source_lines": manifest["source_lines"]}
    for name in ("suspects", "details", "source_lines"):
        fields[name] = tuple(map(tuple, fields[name]))
    fault = Fault(**{name: value for name, value in fields.items() if name in known})
    str(fault)  # fields of the wrong type fail here, as damage, and not when they are shown
    for file, line, text in fault.source_lines:
        if (type(file), type(line), type(text)) != (str, int, str) or not 0 < line < 10**7:
            raise ValueError("a source line is not a file, a line number and a text")
    return fault


@contextlib.contextmanager
def _source_as_it_was(fault: Fault) -> Iterator[None]:
    """Blame names variables from the culprit's line, whose file may be edited or gone."""
    files: dict[str, list[str]] = {}
    for file, line, text in fault.source_lines:
        lines = files.setdefault(file, [])
        lines += [""] * (line - len(lines))
        lines[line - 1] = text
    before = {file: linecache.cache[file] for file in files if file in linecache.cache}
    linecache.cache.update({file: (0, None, lines, file) for file, lines in files.items()})
    try:
        yield
    finally:
        for file in files:
            linecache.cache.pop(file, None)
        linecache.cache.update(before)
