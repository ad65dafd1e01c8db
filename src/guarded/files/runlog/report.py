"""Make one self-contained HTML page from a run log."""

import base64
import glob
import hashlib
import json
import os
import re
import string
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from importlib import resources
from typing import Any

from guarded.files.runlog.ending import ending_of
from guarded.files.runlog.reading import (
    Listing,
    LoggedEvent,
    LoggedRun,
    Progress,
    RunLogError,
    read_log,
)
from guarded.files.runlog.summary import GROUPS, LASTING, Placed, Timeline, group_of, summarise

_SCRIPTS = ("columns.js", "drawing.js", "heat.js", "reading.js", "controls.js")
_FIRST_SIGN = "<strong>First sign of trouble:</strong>"
_ALERT_DELAY = 32  # steps; an event this soon after the loss rose says more than the rise
_MOST_CARDS = 200
_MOST_REPEATS_LISTED = 12


def read_run(path: str, progress: Progress) -> tuple[LoggedRun, list[str]]:
    """A log with the faults and alerts of the other ranks, and notes about what it lacks."""
    run = read_log(path, progress)
    return run, [*_gaps(run), *_add_other_ranks(run, path)]


def page_of(run: LoggedRun, path: str, notes: list[str]) -> str:
    """Adds to the notes if the page has to leave something out."""
    data, events = summarise(run)
    sections = []
    for name in GROUPS:
        groups: dict[object, list[Placed]] = {}
        for placed in events:
            if group_of(placed.event) == name:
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
    script, timeline = "\n".join(map(_asset, _SCRIPTS)), Timeline(run) if run.steps else None
    return string.Template(_asset("page.html")).substitute(
        title=escape(os.path.basename(path)),
        started=escape(f"started {run.time}" if run.time else ""),
        totals=_totals(run, data, events),
        ending=_ending(run, timeline) if timeline else "",
        first=_first_sign(events, timeline),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        events="".join(sections),
        style=_asset("style.css"),
        # Only a "<" could end the script element that holds the data, so it is escaped.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files("guarded.files.runlog") / "page" / name).read_text(encoding="utf-8")


def _gaps(run: LoggedRun) -> list[str]:
    notes = []
    if run.cut_off:
        notes.append("The log is cut off in its last line, which is left out.")
    if bad := run.unreadable:
        listed = ", ".join(map(str, bad[:8])) + (f" and {len(bad) - 8:,} more" if bad[8:] else "")
        notes.append(f"Left out as unreadable: line{'s' if bad[1:] else ''} {listed}.")
    if run.lost:
        notes.append(f"{run.lost:,} records were lost while the disk was full or hung.")
    if not run.steps:
        notes.append("The log holds no steps.")
    return notes


def _add_other_ranks(run: LoggedRun, path: str) -> list[str]:
    """Only the rank where a fault was born can describe it, and each sees its own alerts."""
    stem, extension = os.path.splitext(path)
    notes, places = [], {_identity(event): index for index, event in enumerate(run.events)}
    for other in sorted(glob.glob(f"{glob.escape(stem)}.rank[0-9]*{glob.escape(extension)}")):
        try:
            events = read_log(other, lambda done, total: None, skip_steps=True).events
        except (RunLogError, OSError) as error:
            notes.append(f"The faults of another rank are left out: {error}.")
            continue
        known = dict(places)  # one log may repeat an event, as after a resume
        for event in events:
            if (index := known.get(_identity(event))) is None:
                rank = f", rank {event.rank}" if event.kind == "alert" else ""
                places[_identity(event)] = len(run.events)
                run.events.append(replace(event, near=None, headline=event.headline + rank))
            elif event.kind == "spike" and event.samples:  # only the rank of its birth has those
                run.events[index] = replace(event, near=run.events[index].near)
    return notes


def _identity(event: LoggedEvent) -> object:
    """Events of two ranks that agree in this are one event."""
    if event.kind == "rewind":
        return event.action, event.step
    return (event.module, event.measure) if event.kind == "alert" else event.headline


def _ending(run: LoggedRun, timeline: Timeline) -> str:
    mood, headline, sentences = ending_of(run, timeline)
    text = _prose(" ".join(sentences))
    return f'<section id="ending" class="{mood}"><h2>{headline}</h2><p>{text}</p></section>'


def _first_sign(events: Sequence[Placed], timeline: Timeline | None) -> str:
    """The banner about the first event. The script opens the charts where its button points."""
    if timeline and (surge := timeline.first_surge()):
        position = timeline.positions[surge.at]
        if not events or position + _ALERT_DELAY < events[0].position:
            text = f"The loss had risen to {surge.value:.4g} by step {timeline.steps[surge.at]:,}."
            show = f'<button type="button" data-position="{position}">Show</button>'
            return f'<p id="first">{show}<span>{_FIRST_SIGN} {text}</span></p>'
    if not events:
        return '<p id="first" class="none">No alert, spike or fault was logged.</p>'
    first = events[0]
    text = f"{_FIRST_SIGN} {_prose(first.event.headline)}."
    if first.event.kind not in LASTING and first.event.module:
        text += f" In <code>{escape(first.event.module)}</code>."
    fault = next((placed for placed in events if group_of(placed.event) == "faults"), first)
    if fault is not first:
        text += f" The first NaN or Inf came at step {_jump(fault, f'{fault.event.step:,}')}"
    return f'<p id="first">{_jump(first, "Show", otherwise="")}<span>{text}</span></p>'


def _totals(run: LoggedRun, data: dict[str, Any], events: Sequence[Placed]) -> str:
    counts = {
        "steps": len(run.steps),
        "clipped": sum(data.get("clips", ())),
        "skipped": sum(data.get("skips", ())),
        **{name: sum(group_of(placed.event) == name for placed in events) for name in GROUPS},
    }
    counts["rewinds"] = sum(placed.event.action == "back" for placed in events)
    return "".join(
        f'<div class="{name if count else ""}"><dt>{name}</dt><dd id="total-{name}">{count:,}</dd>'
        "</div>"
        for name, count in counts.items()
    )


def _likeness(placed: Placed) -> object:
    """Faults that agree in this are shown as repeats of the first."""
    event = placed.event
    if group_of(event) != "faults":  # each has its own figures and samples
        return event.headline, placed.position
    path = [text for label, text in event.details if label == "path"]
    return event.headline.rpartition(", step ")[0], event.module, event.sources, *path


def _card(group: Sequence[Placed]) -> str:
    first, event = group[0], group[0].event
    rows = []
    if event.module is not None and event.kind not in LASTING:
        kind = f" ({event.module_type})" if event.module_type else ""
        rows.append(("module", f"<code>{escape((event.module or 'the model') + kind)}</code>"))
    if event.samples:
        more = len(event.samples) - _MOST_REPEATS_LISTED
        listed = ", ".join(map(str, event.samples[:_MOST_REPEATS_LISTED]))
        rows.append(("samples", listed + (f" and {more:,} more" if more > 0 else "")))
    for label, text in event.details:
        if label == "path":
            stops = "".join(f"<li>{escape(stop)}</li>" for stop in text.split(" > "))
            rows.append((label, f'<ol class="path">{stops}</ol>'))
        else:
            rows.append((label, _prose(text)))
    if first.rise is not None and event.kind not in LASTING:
        module, step = escape(first.rise[0] or "the model"), first.rise[1]
        rows.append(("before", f"the norm of <code>{module}</code> rose first, at step {step:,}"))
    if repeats := group[1:]:
        rows.append(("again", _repeats(repeats)))
    labels = [label for label, _ in rows]
    described = "".join(
        f"<dt>{'' if index and label == labels[index - 1] else escape(label)}</dt><dd>{text}</dd>"
        for index, (label, text) in enumerate(rows)
    )
    role = "" if event.exact or len(event.sources) < 2 else "suspect: "
    listings = "".join(_listing(source, role) for source in event.sources)
    show = _jump(first, "Show in the charts", otherwise="")
    return (
        f'<article class="fault"><header><h3>{_prose(event.headline)}</h3>{show}</header>'
        f'<div class="halves"><dl>{described}</dl>{listings and f"<div>{listings}</div>"}</div>'
        "</article>"
    )


def _repeats(repeats: Sequence[Placed]) -> str:
    def button(placed: Placed) -> str:
        rank = f", rank {placed.event.rank}" if placed.event.rank else ""
        return _jump(placed, f"{placed.event.step:,}{rank}")

    if len(repeats) <= _MOST_REPEATS_LISTED:
        return f"at step {' '.join(map(button, repeats))}"
    first = " ".join(map(button, repeats[: _MOST_REPEATS_LISTED // 2]))
    return f"{len(repeats):,} times, at step {first} … {button(repeats[-1])}"


def _jump(placed: Placed, text: str, otherwise: str | None = None) -> str:
    if placed.position is None:
        return text if otherwise is None else otherwise
    event = placed.event
    module = "" if event.module is None else f' data-module="{escape(event.module)}"'
    return (
        f'<button type="button" data-position="{placed.position}" '
        f'data-measure="{escape(event.measure)}"{module}>{text}</button>'
    )


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _listing(source: Listing, role: str) -> str:
    margin = min((len(row) - len(row.lstrip()) for row in source.text if row.strip()), default=0)
    rows = "".join(
        f'<span class="{"culprit" if number == source.line else "line"}"><i>{number}</i>'
        f"{escape(row[margin:])}\n</span>"
        for number, row in enumerate(source.text, start=source.first)
    )
    caption = escape(f"{role}{source.file}:{source.line}")
    return f"<figure><figcaption>{caption}</figcaption><pre>{rows}</pre></figure>"
