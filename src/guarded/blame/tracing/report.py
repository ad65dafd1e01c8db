"""Walk back from a marked value, and describe its birth."""

import linecache
import os
from collections.abc import Sequence
from typing import Any

from guarded.blame import advice, marks
from guarded.blame.finding import Finding, Rows
from guarded.blame.marks import Birth, Mark
from guarded.blame.origin import failure
from guarded.blame.tracing.events import Event, Scene
from guarded.blame.tracing.logbook import Read, writers


def fault_behind(mark: Mark, reached: str, epoch: int) -> Finding:
    """Never fails: if blame does, the fault is reported without it."""
    try:
        return _describe(marks.find_birth(mark, writers), reached, epoch)
    except Exception as error:
        return failure(error, "outside", mark.kind, reached)


def _describe(birth: Birth, reached: str, epoch: int) -> Finding:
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
        owner = name.rpartition(".")[0] if phase == "parameter" else ""
        if scene.module is not None and owner != scene.module:
            fields.update(module=owner, module_type=None)
        why = advice.why(phase, None, kind, ())
        if isinstance(origin, Event) and origin.scene.place is not None:
            rows.append(("written", f"by `{origin.op}` at {_line(origin.scene)}"))
    if scene.place is None and scene.node is not None:
        rows.append(("node", f"{scene.node} (traced without source lines)"))
    unplaced = fields["phase"] == "backward" and scene.place is None and scene.node is None
    if birth.mask is not None and not start:
        rows.append(("mask", f"the Inf {_mask_place(birth.mask)} is taken to be deliberate"))
    return Finding(
        kind=kind,
        place=scene.place,
        exact=fields["phase"] != "outside" and not unplaced,
        seen=[*rows, *_path_row(birth.path[start:])],
        reached=reached,
        why=why,
        culprit=site.culprit,
        caveat="the forward ran outside detect_anomaly" if unplaced else None,
        **fields,
    )


def _handed_over(path: Sequence[Mark], epoch: int) -> int:
    """The index on the path that is blamed. It is 0 unless the model was given the bad tensor.

    That is so for a weight that was spoilt before this forward, or a batch with a NaN put in it.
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
