"""Write a fault to a file, within limits, without ever stopping training."""

import contextlib
import itertools
import linecache
import logging
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from guarded.blame import faults
from guarded.blame.finding import with_rows
from guarded.blame.replay import plain_eager
from guarded.fault import Fault, places_of
from guarded.files.faults import container, culprits, records
from guarded.files.faults.tensors import TensorTable, Unsavable
from guarded.options import Options
from guarded.ranks import current_rank
from guarded.records.entry import Entry
from guarded.records.record import Sink

log = logging.getLogger("guarded")

_ABANDONED_AFTER = 3600  # seconds without a write, for the partial file of a killed process


def save_fault(
    folder: str | os.PathLike[str], entry: Entry | None, sink: Sink | None, fault: Fault
) -> Fault:
    """The fault, with a row that names its file or says why there is none. Never raises."""
    try:
        row = _save(Path(folder).expanduser().absolute(), entry, sink, fault)
    except Exception as error:
        log.debug("saving a fault failed", exc_info=True)
        row = f"no: writing to {os.fspath(folder)} failed: {error}"
    return with_rows(fault, ("saved", row))


def _save(folder: Path, entry: Entry | None, sink: Sink | None, fault: Fault) -> str:
    options = sink[0].program.options if sink else Options()
    folder.mkdir(parents=True, exist_ok=True)
    rank = fault.rank or current_rank()
    ours = f"fault-step*-rank{rank}.guarded"
    _remove_abandoned(folder, ours)
    files = list(folder.glob(ours))
    if (count := len(files)) >= options.max_fault_files:
        return f"no: {folder} holds {count} from this rank; delete some, or raise max_fault_files"
    if 2 * count >= options.max_fault_files > 2 and (same := _holding(files, fault)):
        return f"no: {same} has the same blame, and the room that is left is for other faults"
    path = _free_name(folder, fault.step, rank)
    header = _header(fault)
    try:
        if entry is None or sink is None or (sink[0].explain and entry.culprit is None):
            raise Unsavable("no guarded graph holds the fault")
        _write_whole(path, header, entry, sink)
        return str(path)
    except Unsavable as error:
        reason = str(error)
    except Exception as error:  # as from a full disk, which may still have room for the report
        log.debug("saving the tensors of a fault failed", exc_info=True)
        reason = f"saving the tensors failed: {error!r:.200}"
    container.write(path, container.encode_manifest({**header, "not_replayable": reason}), ())
    return f"{path} (the report only: {reason})"


def _write_whole(path: Path, header: dict[str, Any], entry: Entry, sink: Sink) -> None:
    run, probe, _ = sink
    tensors = TensorTable()
    if entry.culprit is not None:
        body = {"culprit": culprits.encode(entry.culprit, tensors)}
    else:
        origin = faults.find_origin(entry, run, probe)
        if not origin.replays:
            raise Unsavable(origin.caveat or "it could not be replayed")
        with plain_eager():
            body = {"record": records.encode(entry, sink, origin.replays, tensors)}
    manifest = container.encode_manifest({**header, **body, "tensors": tensors.entries})
    # An upper bound: the manifest is stored compressed, and each member has two headers.
    size = tensors.size + len(manifest) + 200 * (len(tensors.entries) + 2)
    if size > run.program.options.max_fault_bytes:
        raise Unsavable(f"a replay needs {size:,} bytes; raise max_fault_bytes")
    if 2 * size > shutil.disk_usage(path.parent).free:  # leave room for the next checkpoint
        raise Unsavable(f"a replay needs {size:,} bytes, over half of what is free on the disk")
    container.write(path, manifest, tensors.members())


def _header(fault: Fault) -> dict[str, Any]:
    return {
        "torch": str(torch.__version__),
        "fault": fault.to_dict(),
        "source_lines": [
            [file, line, linecache.getline(file, line).strip()] for file, line in places_of(fault)
        ],
    }


def _holding(files: list[Path], fault: Fault) -> Path | None:
    wanted = {name: getattr(fault, name) for name in ("phase", "op", "file", "line", "tensor")}
    for path in sorted(files):
        with contextlib.suppress(ValueError, OSError), container.opened(str(path)) as (saved, _):
            if wanted.items() <= saved["fault"].items():
                return path
    return None


def _free_name(folder: Path, step: int, rank: int) -> Path:
    """A resumed run may fail at the same step again."""
    suffixes = (f".{number}" if number else "" for number in itertools.count())
    paths = (folder / f"fault-step{step}{s}-rank{rank}.guarded" for s in suffixes)
    return next(path for path in paths if not path.exists())


def _remove_abandoned(folder: Path, pattern: str) -> None:
    for partial in folder.glob(f".{pattern}.*.part"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()
