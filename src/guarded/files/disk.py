"""What fault files, run logs and reports share: safe writing, and reasons to refuse a file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

HEAD_BYTES = 256  # enough for `what_it_is`

_SIGNS = {
    b"guarded-fault.json": "it is a fault file, which `guarded replay` opens",
    b"guarded.runlog": "it is a run log, which `guarded report` shows",
    b"data.pkl": "it is a checkpoint, which guarded never opens",
}
_FIRST_BYTES = {
    b"\x80": "it looks like a pickle, which guarded never opens",
    b"PK": "it is a ZIP archive",
    b"\x1f\x8b": "it is compressed with gzip",
    b"\xff\xfe": "it is text in UTF-16, not UTF-8",
    b"\xfe\xff": "it is text in UTF-16, not UTF-8",
}


def what_it_is(head: bytes) -> str | None:
    """Describes a file that was refused by its first bytes, if they say anything."""
    reasons = [reason for sign, reason in _SIGNS.items() if sign in head]
    reasons += [reason for start, reason in _FIRST_BYTES.items() if head.startswith(start)]
    return next(iter(reasons), None) if head else "it is empty"


def file_path(option: str, given: object) -> str:
    """Absolute, since the script may change its working directory."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise ValueError(f"{option} must be the path of a file, not {given!r}")
    path: str = os.path.abspath(os.path.expanduser(given))
    if os.fspath(given).endswith(("/", os.sep)) or os.path.isdir(path):
        raise ValueError(f"{option} must be a file, but {os.fspath(given)!r} is a folder")
    return path


def too_new(version: object, known: int) -> str:
    return (
        f"has format version {version}, which is newer than this guarded reads ({known}); "
        "upgrade with `pip install -U torch-guarded`"
    )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A hidden file that takes the place of `path` once it is whole, and is otherwise removed."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
