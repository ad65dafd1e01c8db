"""`guarded report`."""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from guarded.cli.progress import progress
from guarded.files import disk
from guarded.files.runlog import export
from guarded.files.runlog.report import page_of, read_run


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
    parser.set_defaults(main=_report)


def _report(given: argparse.Namespace) -> int:
    log, board, quiet = given.log, given.tensorboard, given.quiet
    if board is not None:
        export.require_tensorboard(board)
    with progress(f"reading {log}", quiet) as shown:
        run, notes = read_run(log, shown)
    wants_page = given.output is not None or (given.csv is None and board is None)
    page = _target(log, given.output, ".html", "--output") if wants_page else None
    table = None if given.csv is None else _target(log, given.csv, ".csv", "--csv")
    if page is not None and table is not None and page.resolve() == table.resolve():
        raise ValueError("--output and --csv name the same place")
    if page is not None:
        with _writing(page, "--output") as file:
            file.write(page_of(run, log, notes))
    if table is not None:
        with progress(f"writing {table}", quiet) as shown, _writing(table, "--csv") as file:
            export.write_csv(run, file, shown)
    if board is not None:
        with progress(f"writing {board}", quiet) as shown:
            export.write_tensorboard(run, board, shown)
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
    try:
        with _opened(target) as file:
            text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
            try:
                yield text
            finally:
                text.detach()
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = f"{error.strerror}; choose another place with {flag}"
        raise ValueError(f"cannot write {target}: {reason}") from error


def _opened(target: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    if str(target) == "-":
        return contextlib.nullcontext(sys.stdout.buffer)
    if target.exists() and not target.is_file():  # a pipe or a device
        return target.open("wb")
    target.resolve().parent.mkdir(parents=True, exist_ok=True)
    return disk.replacing(target.resolve())  # a browser may have the old page open
