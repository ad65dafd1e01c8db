"""A fault file is a ZIP archive: a JSON manifest first, then the raw bytes of each tensor."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from guarded.files import disk

FORMAT = "guarded.fault"
VERSION = 1

_MANIFEST = "guarded-fault.json"
_LARGEST_MANIFEST = 2**29
_CHUNK = 2**24
# What reading raises for bytes that are damaged, and decoding for JSON of the wrong shape.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ArithmeticError),
    *(LookupError, TypeError, ValueError, AttributeError, AssertionError),
)


class FaultFileError(ValueError):
    """Says why a file cannot be opened as a fault file."""


def write(path: Path, manifest: bytes, members: Iterable[tuple[str, memoryview]]) -> None:
    """Afterwards `path` is either whole or absent."""
    with disk.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, manifest, zipfile.ZIP_DEFLATED)
        for name, data in members:
            with archive.open(name, "w", force_zip64=len(data) >= 2**30) as member:
                member.write(data)


def encode_manifest(fields: dict[str, Any]) -> bytes:
    whole = {"format": FORMAT, "version": VERSION, **fields}
    return json.dumps(whole, separators=(",", ":"), allow_nan=False).encode()


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[dict[str, Any], zipfile.ZipFile]]:
    """The manifest and the archive. What goes wrong inside the block is put down to the file."""
    with open(path, "rb") as file:
        head = file.read(disk.HEAD_BYTES)
        if not _holds_manifest(file):
            raise FaultFileError(f"{path} {_why_not(head)}")
        with as_damage(path), zipfile.ZipFile(file) as archive:
            yield _read_manifest(archive), archive


@contextlib.contextmanager
def as_damage(path: str) -> Iterator[None]:
    """Reports an error as damage. A replay needs this too: some wrong values show only there."""
    try:
        yield
    except FaultFileError as error:
        raise FaultFileError(f"{path} {error}") from None
    except _DAMAGE as error:
        raise FaultFileError(f"{path} is damaged: {error!r:.200}") from error


def read_into(archive: zipfile.ZipFile, name: str, buffer: memoryview) -> None:
    with archive.open(name) as member:
        for start in range(0, len(buffer), _CHUNK):
            buffer[start : start + _CHUNK] = member.read(_CHUNK)


def _holds_manifest(file: Any) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return _MANIFEST in archive.namelist()
    except _DAMAGE:
        return False


def _why_not(head: bytes) -> str:
    if _MANIFEST.encode() in head or (head.startswith(b"PK") and len(head) < 64):
        return "is truncated or damaged: the list of its contents is missing; copy it again"
    usual = "those end in .guarded, and are written where the option fault_dir says"
    return f"is not a fault file: {disk.what_it_is(head) or usual}"


def _read_manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    if archive.getinfo(_MANIFEST).file_size > _LARGEST_MANIFEST:
        raise FaultFileError("is damaged: its manifest is larger than any that guarded writes")
    manifest: dict[str, Any] = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != FORMAT:
        raise FaultFileError(f"is not a fault file: its format is {manifest['format']!r:.80}")
    if manifest["version"] > VERSION:
        raise FaultFileError(disk.too_new(manifest["version"], VERSION))
    return manifest
