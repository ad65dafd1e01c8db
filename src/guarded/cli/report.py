"""`guarded report`."""

import argparse
import contextlib
import errno
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from guarded.cli.progress import progress
from guarded.runlog import export
from guarded.runlog.report import page_of, read_run


def add_command(command: Callable[..., argparse.ArgumentParser]) -> None:
    parser = command("report", "make one HTML page from a run log, or export its figures")
    add = parser.add_argument
    add("log", metavar="LOG", help="what protect(run_log=...) wrote")
    page = "the page, or - to print it (default: LOG as .html, unless you ask for an export)"
    add("-o", "--output", metavar="PAGE", help=page)
    add(
        "--csv", metavar="FILE", help="write the figures as CSV, a row for each step; - prints them"
    )
    add("--tensorboard", metavar="DIR", help="write the figures as TensorBoard events")
    add("-q", "--quiet", action="store_true", help="show no progress")
    parser.set_defaults(main=lambda a: report(a.log, a.output, a.quiet, a.csv, a.tensorboard))


def report(
    log: str, output: str | None, quiet: bool, csv: str | None = None, board: str | None = None
) -> int:
    if stat.S_ISDIR(os.stat(log).st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), log)
    wants_page = output is not None or (csv is None and board is None)
    page = _target(log, output, ".html", "--output") if wants_page else None
    table = None if csv is None else _target(log, csv, ".csv", "--csv")
    if page is not None and table is not None and page.resolve() == table.resolve():
        raise ValueError("--output and --csv name the same place")
    if board is not None:
        export.require_tensorboard(board)
    with progress(f"reading {log}", quiet) as report_progress:
        history, notes = read_run(log, report_progress)
    if page is not None:
        text = page_of(history, log, notes)
        with _writing(page, "--output") as file:
            file.write(text)
    if table is not None:
        with progress(f"writing {table}", quiet) as shown, _writing(table, "--csv") as file:
            export.write_csv(history, file, shown)
    if board is not None:
        with progress(f"writing {board}", quiet) as shown:
            export.write_tensorboard(history, board, shown)
    for note in notes:
        print(f"guarded: {note}", file=sys.stderr)
    written = [str(place) for place in (page, table, board) if place is not None]
    if "-" not in written:
        print(*written, sep="\n")
    return 0


def _target(log: str, given: str | None, suffix: str, flag: str) -> Path:
    beside = Path(log.removesuffix(".gz")).with_suffix(suffix)
    target = Path(given) if given else beside
    if given != "-" and target.is_dir():
        target /= beside.name
    if target.exists() and target.samefile(log):
        raise ValueError(f"that would overwrite the log {log}; choose another file with {flag}")
    return target


@contextlib.contextmanager
def _writing(target: Path, flag: str) -> Iterator[TextIO]:
    """A page that is open in a browser is replaced whole, or not at all."""
    if str(target) == "-":
        stream = io.TextIOWrapper(sys.stdout.buffer, "utf-8", "backslashreplace", newline="")
        try:
            yield stream
        finally:
            stream.detach()
        return
    in_place = target.exists() and not target.is_file()  # a pipe or a device
    final = target if in_place else target.resolve()
    partial = final if in_place else final.with_name(f".{final.name}.{os.getpid()}.part")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        if not in_place:
            partial.replace(final)
    except OSError as error:
        reason = f"{error.strerror}; choose another place with {flag}"
        raise ValueError(f"cannot write {target}: {reason}") from error
    finally:
        if not in_place and partial.exists():
            partial.unlink()
