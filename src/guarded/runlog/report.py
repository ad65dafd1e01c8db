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
from guarded.runlog.summary import GROUPS, Placed, group_of, summarise

_MOST_CARDS = 200
_MOST_REPEATS_LISTED = 12


def read_run(path: str, progress: Progress) -> tuple[History, list[str]]:
    """A log with the faults and alerts of the other ranks, and notes about what it lacks."""
    history = read_log(path, progress)
    return history, [*_gaps(history), *_add_other_ranks(history, path)]


def make_page(path: str, progress: Progress) -> tuple[str, list[str]]:
    """The page, and the notes on it."""
    history, notes = read_run(path, progress)
    return page_of(history, path, notes), notes


def page_of(history: History, path: str, notes: list[str]) -> str:
    """Adds to the notes if the page has to leave something out."""
    data, events = summarise(history)
    sections = []
    for name in GROUPS:
        groups: dict[object, list[Placed]] = {}
        for placed in events:
            if group_of(placed.fault) == name:
                groups.setdefault(_likeness(placed), []).append(placed)
        cards = list(groups.values())
        if len(cards) > _MOST_CARDS:
            notes.append(
                f"Of {len(cards):,} different {name}, the first and last 100 are described."
            )
            del cards[_MOST_CARDS // 2 : -_MOST_CARDS // 2]
        if cards:
            heading = f'<section id="{name}" class="events"><h2>{name.capitalize()}</h2>'
            sections.append(f"{heading}{''.join(map(_card, cards))}</section>")
    script = _asset("charts.js")
    return string.Template(_asset("page.html")).substitute(
        title=escape(os.path.basename(path)),
        started=escape(f"started {history.time}" if history.time else ""),
        totals=_totals(history, data, events),
        first=_first_sign(events),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        events="".join(sections),
        style=_asset("style.css"),
        # Inside a script element only "<" can end the data.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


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
    """Only the rank where a fault was born can describe it, and each sees its own alerts."""
    stem, extension = os.path.splitext(path)
    notes = []
    for other in sorted(glob.glob(f"{glob.escape(stem)}.rank[0-9]*{glob.escape(extension)}")):
        known = {(fault.step, fault.rank, fault.headline) for fault in history.faults}
        alerted = {(alert.module, alert.measure) for alert in history.alerts}
        try:
            its = read_log(other, lambda done, total: None, faults_only=True)
        except (RunLogError, OSError) as error:
            notes.append(f"The faults of another rank are left out: {error}.")
            continue
        # All ranks log a spike, but only that of its birth has the samples.
        fuller = {(fault.step, fault.rank): fault for fault in its.faults if fault.samples}
        history.faults[:] = [
            dataclasses.replace(fuller[key], near=fault.near)
            if fault.kind == "spike" and (key := (fault.step, fault.rank)) in fuller
            else fault
            for fault in history.faults
        ]
        history.faults += [
            dataclasses.replace(fault, near=None)
            for fault in its.faults
            if (fault.step, fault.rank, fault.headline) not in known
        ]
        history.alerts += [
            dataclasses.replace(alert, near=None, headline=f"{alert.headline}, rank {alert.rank}")
            for alert in its.alerts
            if (alert.module, alert.measure) not in alerted
        ]
    return notes


def _first_sign(events: Sequence[Placed]) -> str:
    """The page opens on the step of its button."""
    if not events:
        return '<p id="first" class="calm">No alert, spike or fault was logged.</p>'
    first = events[0]
    text = f"<strong>First sign of trouble:</strong> {_prose(first.fault.headline)}."
    if first.fault.kind != "alert" and first.fault.module:
        text += f" In <code>{escape(first.fault.module)}</code>."
    fault = next((placed for placed in events if group_of(placed.fault) == "faults"), first)
    if fault is not first:
        text += f" The first NaN or Inf came at step {_jump(fault, f'{fault.fault.step:,}')}"
    return f'<p id="first">{_jump(first, "Show", otherwise="")}<span>{text}</span></p>'


def _totals(history: History, data: dict[str, Any], events: Sequence[Placed]) -> str:
    totals = data.get("totals", {"skips": 0, "clips": 0})
    counts = {
        "steps": len(history.steps),
        "clipped": totals["clips"],
        "skipped": totals["skips"],
        **{name: sum(group_of(placed.fault) == name for placed in events) for name in GROUPS},
    }
    return "".join(
        f'<div class="{name if count else ""}"><dt>{name}</dt><dd id="total-{name}">{count:,}</dd>'
        "</div>"
        for name, count in counts.items()
    )


def _likeness(placed: Placed) -> object:
    """Faults that agree in this are shown as repeats of the first."""
    fault = placed.fault
    if group_of(fault) != "faults":  # each has its own figures and samples
        return fault.headline, placed.position
    path = [text for label, text in fault.details if label == "path"]
    return fault.headline.rpartition(", step ")[0], fault.module, fault.sources, *path


def _card(group: Sequence[Placed]) -> str:
    first, fault = group[0], group[0].fault
    rows = []
    if fault.module is not None and fault.kind != "alert":
        kind = f" ({fault.module_type})" if fault.module_type else ""
        rows.append(("module", f"<code>{escape((fault.module or 'the model') + kind)}</code>"))
    if fault.samples:
        more = len(fault.samples) - _MOST_REPEATS_LISTED
        listed = ", ".join(map(str, fault.samples[:_MOST_REPEATS_LISTED]))
        rows.append(("samples", listed + (f" and {more:,} more" if more > 0 else "")))
    for label, text in fault.details:
        if label == "path":
            stops = "".join(f"<li>{escape(stop)}</li>" for stop in text.split(" > "))
            rows.append((label, f'<ol class="path">{stops}</ol>'))
        else:
            rows.append((label, _prose(text)))
    if first.rise is not None and fault.kind != "alert":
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
    show = _jump(first, "Show in the charts", otherwise="")
    return (
        f'<article class="fault"><header><h3>{_prose(fault.headline)}</h3>{show}</header>'
        f'<div class="halves"><dl>{described}</dl>{listings and f"<div>{listings}</div>"}</div>'
        "</article>"
    )


def _repeats(repeats: Sequence[Placed]) -> str:
    def button(placed: Placed) -> str:
        rank = f", rank {placed.fault.rank}" if placed.fault.rank else ""
        return _jump(placed, f"{placed.fault.step:,}{rank}")

    if len(repeats) <= _MOST_REPEATS_LISTED:
        return f"at step {' '.join(map(button, repeats))}"
    first = " ".join(map(button, repeats[: _MOST_REPEATS_LISTED // 2]))
    return f"{len(repeats):,} times, at step {first} … {button(repeats[-1])}"


def _jump(placed: Placed, text: str, otherwise: str | None = None) -> str:
    if placed.position is None:
        return text if otherwise is None else otherwise
    fault = placed.fault
    module = "" if fault.module is None else f' data-module="{escape(fault.module)}"'
    return (
        f'<button type="button" data-position="{placed.position}" '
        f'data-measure="{escape(fault.measure)}"{module}>{text}</button>'
    )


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
