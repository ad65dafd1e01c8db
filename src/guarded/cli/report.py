"""`guarded report`."""

import errno
import os
import stat
import sys
from pathlib import Path

from guarded.cli.progress import progress
from guarded.runlog.report import make_page


def report(log: str, output: str | None, quiet: bool) -> int:
    if stat.S_ISDIR(os.stat(log).st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), log)
    target = Path(output) if output else Path(log.removesuffix(".gz")).with_suffix(".html")
    if target.is_dir():
        target /= Path(log).with_suffix(".html").name
    if target.exists() and target.samefile(log):
        raise ValueError(f"the page would overwrite the log {log}; choose another with --output")
    with progress(f"reading {log}", quiet) as report_progress:
        page, notes = make_page(log, report_progress)
    for note in notes:
        print(f"guarded: {note}", file=sys.stderr)
    content = page.encode(errors="backslashreplace")
    if output == "-":
        sys.stdout.buffer.write(content)
        return 0
    try:
        _write(target, content)
    except OSError as error:
        reason = f"{error.strerror}; choose another place with --output"
        raise ValueError(f"cannot write {target}: {reason}") from error
    print(target)
    return 0


def _write(target: Path, content: bytes) -> None:
    """A page that is open in a browser is replaced whole, or not at all."""
    if target.exists() and not target.is_file():  # a pipe or a device
        target.write_bytes(content)
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
