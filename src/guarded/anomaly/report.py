"""Walk back from a marked value, and describe its birth as a `Fault`."""

import linecache
import logging
import os
from collections.abc import Sequence
from typing import Any

from guarded.anomaly.events import Event, Rows, Scene
from guarded.anomaly.ledger import Read, writers
from guarded.blame import advice, marks
from guarded.blame.marks import Birth, Mark
from guarded.fault import Fault

log = logging.getLogger("guarded")


def fault_behind(mark: Mark, reached: str, epoch: int) -> Fault:
    """Never fails: if blame does, the fault is reported without it."""
    try:
        return _describe(marks.find_birth(mark, writers), reached, epoch)
    except Exception as error:
        log.exception("guarded found a fault but failed to find its origin")
        return Fault(
            phase="outside",
            kind=mark.kind,
            details=(("reached", reached), ("note", f"finding the origin failed: {error!r}")),
        )


def _describe(birth: Birth, reached: str, epoch: int) -> Fault:
    start = _handed_over(birth.path, epoch)
    mark = birth.path[start]
    site: Event | Read = mark.site
    scene, rows = site.scene, [*site.rows]
    fields: dict[str, Any] = {"module": scene.module, "module_type": scene.module_type}
    kind, origin = birth.kind, birth.mark.site
    if isinstance(site, Event):
        fields.update(phase=site.phase, op=site.op)
        why = site.why
    elif site.label is None:
        fields.update(phase="outside")
        why = "no operator wrote it here: it is older, or from NumPy, a kernel or a collective"
    else:
        phase, name = site.label.phase, site.label.name
        fields.update(phase=phase, tensor=name)
        owner = (name or "").rpartition(".")[0] if phase == "parameter" else ""
        if scene.module is not None and owner != scene.module:
            fields.update(module=owner, module_type=None)
        why = advice.why(phase, None, kind, ())
        if isinstance(origin, Event) and origin.scene.place is not None:
            rows.append(("written", f"by `{origin.op}` at {_line(origin.scene)}"))
    if scene.place is None and scene.node is not None:
        rows.append(("node", f"{scene.node} (traced without source lines)"))
    unplaced = fields["phase"] == "backward" and scene.place is None and scene.node is None
    if unplaced:
        rows.append(("note", "not exact: the forward ran outside detect_anomaly"))
    if birth.mask is not None and not start:
        rows.append(("mask", f"the Inf {_mask_place(birth.mask)} is taken to be deliberate"))
    rows += [*_path_row(birth.path[start:]), ("reached", reached), *([("why", why)] if why else [])]
    file, line = scene.place or (None, None)
    return Fault(
        kind=kind,
        file=file,
        line=line,
        exact=fields["phase"] != "outside" and not unplaced,
        suspects=(scene.place,) if scene.place else (),
        details=tuple(rows),
        **fields,
    )


def _handed_over(path: Sequence[Mark], epoch: int) -> int:
    """Where on the path the blame goes: to its start, or to a tensor that the model was given.

    That is a weight that was spoilt before this forward, or a batch with a NaN put in it.
    """
    origin = path[0].site
    put_in = isinstance(origin, Event) and origin.literal and not origin.in_forward
    for index in reversed(range(1, len(path))):
        read, write = path[index].site, path[index - 1].site
        stored = isinstance(read, Read) and read.label and read.label.phase == "parameter"
        if stored and (not write.in_forward or write.epoch < epoch):
            return index
    labelled = (i for i, mark in enumerate(path) if isinstance(mark.site, Read) and mark.site.label)
    return next(labelled, 0) if put_in else 0


def _line(scene: Scene) -> str:
    assert scene.place is not None
    file, line = scene.place
    return f"{os.path.basename(file)}:{line}   {linecache.getline(file, line).strip()}".rstrip()


def _mask_place(mask: Mark) -> str:
    site = mask.site
    if isinstance(site, Read) and site.label is not None:
        return f"in {site.label.name}"
    return f"written at line {site.scene.place[1]}" if site.scene.place else "in a mask"


def _path_row(path: Sequence[Mark]) -> Rows:
    modules = list(dict.fromkeys(filter(None, (mark.site.scene.module for mark in path))))
    return advice.path_rows(modules, str)
