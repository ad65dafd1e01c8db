"""Make one self-contained HTML page from a run log."""

import base64
import dataclasses
import glob
import hashlib
import json
import os
import re
import string
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import Any

from guarded.runlog.reading import History, Progress, RunLogError, Source, read_log
from guarded.runlog.summary import Placed, summarise

_MOST_CARDS = 200
_MOST_REPEATS_LISTED = 12


def make_page(path: str, progress: Progress) -> tuple[str, list[str]]:
    """The page, and the notes on it about what the log lacks."""
    history = read_log(path, progress)
    notes = [*_gaps(history), *_add_other_ranks(history, path)]
    data, faults = summarise(history)
    groups: dict[object, list[Placed]] = {}
    for placed in faults:
        groups.setdefault(_likeness(placed), []).append(placed)
    cards = list(groups.values())
    if len(cards) > _MOST_CARDS:
        notes.append(f"Of {len(cards):,} different faults, the first and last 100 are described.")
        del cards[_MOST_CARDS // 2 : -_MOST_CARDS // 2]
    script = _asset("charts.js")
    page = string.Template(_asset("page.html")).substitute(
        title=escape(os.path.basename(path)),
        started=escape(f"started {history.time}" if history.time else ""),
        totals=_totals(history, data),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        faults="".join(map(_card, cards)) or '<p class="quiet">No faults.</p>',
        style=_asset("style.css"),
        # Inside a script element only "<" can end the data.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page, notes


def _asset(name: str) -> str:
    return (resources.files("guarded.runlog") / "page" / name).read_text(encoding="utf-8")


def _gaps(history: History) -> list[str]:
    notes = []
    if history.cut_off:
        notes.append("The log is cut off in its last line, which is left out.")
    if bad := list(dict.fromkeys(history.unreadable)):
        listed = ", ".join(map(str, bad[:8])) + (f" and {len(bad) - 8:,} more" if bad[8:] else "")
        notes.append(f"Left out as unreadable: line{'s' if bad[1:] else ''} {listed}.")
    if history.lost:
        notes.append(f"{history.lost:,} records were lost while the disk was full or hung.")
    if not history.steps:
        notes.append("The log holds no steps.")
    return notes


def _add_other_ranks(history: History, path: str) -> list[str]:
    """Only the rank where a fault was born can describe it."""
    stem, extension = os.path.splitext(path)
    notes = []
    for other in sorted(glob.glob(f"{glob.escape(stem)}.rank[0-9]*{glob.escape(extension)}")):
        known = {(fault.step, fault.rank, fault.headline) for fault in history.faults}
        try:
            faults = read_log(other, lambda done, total: None, faults_only=True).faults
        except (RunLogError, OSError) as error:
            notes.append(f"The faults of another rank are left out: {error}.")
            continue
        history.faults += [
            dataclasses.replace(fault, near=None)
            for fault in faults
            if (fault.step, fault.rank, fault.headline) not in known
        ]
    return notes


def _totals(history: History, data: dict[str, Any]) -> str:
    totals = data.get("totals", {"skips": 0, "clips": 0})
    counts = {
        "steps": len(history.steps),
        "clipped": totals["clips"],
        "skipped": totals["skips"],
        "faults": len(history.faults),
    }
    return "".join(
        f'<div class="{name if count else ""}"><dt>{name}</dt><dd id="total-{name}">{count:,}</dd>'
        "</div>"
        for name, count in counts.items()
    )


def _likeness(placed: Placed) -> object:
    """Faults that agree in this are shown as repeats of the first."""
    fault = placed.fault
    path = [text for label, text in fault.details if label == "path"]
    return fault.headline.rpartition(", step ")[0], fault.module, fault.sources, *path


def _card(group: Sequence[Placed]) -> str:
    first, fault = group[0], group[0].fault
    rows = []
    if fault.module is not None:
        kind = f" ({fault.module_type})" if fault.module_type else ""
        rows.append(("module", f"<code>{escape((fault.module or 'the model') + kind)}</code>"))
    for label, text in fault.details:
        if label == "path":
            stops = "".join(f"<li>{escape(stop)}</li>" for stop in text.split(" > "))
            rows.append((label, f'<ol class="path">{stops}</ol>'))
        else:
            rows.append((label, _prose(text)))
    if first.rise is not None:
        module, step = escape(first.rise[0] or "the model"), first.rise[1]
        rows.append(("before", f"the norm of <code>{module}</code> rose first, at step {step:,}"))
    if repeats := group[1:]:
        rows.append(("again", _repeats(repeats)))
    labels = [label for label, _ in rows]
    described = "".join(
        f"<dt>{'' if index and label == labels[index - 1] else escape(label)}</dt><dd>{text}</dd>"
        for index, (label, text) in enumerate(rows)
    )
    role = "" if fault.exact or len(fault.sources) < 2 else "suspect: "
    listings = "".join(_listing(source, role) for source in fault.sources)
    show = "" if first.position is None else _jump(first, "Show in the charts")
    return (
        f'<article class="fault"><header><h3>{_prose(fault.headline)}</h3>{show}</header>'
        f'<div class="halves"><dl>{described}</dl><div>{listings}</div></div></article>'
    )


def _repeats(repeats: Sequence[Placed]) -> str:
    def button(placed: Placed) -> str:
        rank = f", rank {placed.fault.rank}" if placed.fault.rank else ""
        return _jump(placed, f"{placed.fault.step:,}{rank}")

    if len(repeats) <= _MOST_REPEATS_LISTED:
        return f"at step {' '.join(map(button, repeats))}"
    first = " ".join(map(button, repeats[: _MOST_REPEATS_LISTED // 2]))
    return f"{len(repeats):,} times, at step {first} … {button(repeats[-1])}"


def _jump(placed: Placed, text: str) -> str:
    if placed.position is None:
        return text
    return f'<button type="button" data-position="{placed.position}">{text}</button>'


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _listing(source: Source, role: str) -> str:
    margin = min((len(row) - len(row.lstrip()) for row in source.text if row.strip()), default=0)
    rows = "".join(
        f'<span class="{"culprit" if number == source.line else "line"}"><i>{number}</i>'
        f"{escape(row[margin:])}\n</span>"
        for number, row in enumerate(source.text, start=source.first)
    )
    caption = escape(f"{role}{source.file}:{source.line}")
    return f"<figure><figcaption>{caption}</figcaption><pre>{rows}</pre></figure>"
