"""Say in plain words how a logged run ended."""

import itertools
import math
from typing import NamedTuple

from guarded.files.runlog.reading import LoggedRun
from guarded.files.runlog.summary import Timeline

_ENDS = {
    "exit": "The process exited, and logged no error.",
    "error": "The process ended with an error: {error}",
    "sigterm": "The process was stopped by SIGTERM.",
    "open": "The log has no end, so the run is still going, or was killed.",
}


class Ending(NamedTuple):
    mood: str  # "bad", "mixed" or "calm"
    headline: str
    sentences: list[str]


def ending_of(run: LoggedRun, timeline: Timeline) -> Ending:
    steps, course, (how, error) = timeline.steps, timeline.course(), run.end or ("", "")
    rewinds = [event for event in run.events if event.kind == "rewind"]
    actions = [event.action for event in rewinds]
    latest = run.starts[-1] if run.starts else 0  # a run may be resumed after it has given up
    gave_up = any(e.action == "give_up" and timeline.index_of(e) >= latest for e in rewinds)
    failing = len(list(itertools.takewhile(bool, timeline.skipped[::-1])))
    last, skips = f"step {steps[-1]:,}", int(timeline.skipped.sum())
    troubles = {
        f"The run gave up after {last}: rewinding did not save it.": gave_up,
        f"The loss ended well above its best, at {last}.": course and course.has_risen,
        f"The run ended with an error after {last}.": how == "error",
        f"The last {failing:,} steps were skipped, up to {last}.": failing > 1,
    }
    trouble = next((text for text, holds in troubles.items() if holds), None)

    loss = "No finite loss was logged."
    if course is not None:
        first, best, end = (f"{level.value:.4g}" for level in course[:3])
        new = " on the new data" if timeline.new_data() else ""
        loss = f"The loss went from {first} to {end}; its best{new} was {best}"
        loss += f", around step {steps[course.best.at]:,}."
    counts = f"{_counted(skips, 'step was', 'steps were')} skipped"
    if actions:
        counts += f", and {_counted(actions.count('back'), 'rewind was', 'rewinds were')} made"
    if "forward" in actions:
        counts += f" ({actions.count('forward'):,} undone, since the data had changed)"
    sentences = [loss, f"{counts}."]
    if (pace := run.steps[-1].pace) and pace.rate_factor != 1:
        sentences.append(f"The learning rate ended at {pace.rate_factor:.4g} times the one set.")
    if 0 < (seconds := _seconds(run)) < math.inf:
        sentences.append(f"The steps took {_duration(seconds)}.")
    if how in _ENDS:
        sentences.append(_ENDS[how].format(error=error))
    is_calm = how in ("exit", "") and not (run.events or timeline.first_surge())
    mood = "bad" if trouble else "calm" if is_calm else "mixed"
    return Ending(mood, trouble or f"The run reached {last}.", sentences)


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {many}" if count > 1 else f"{count or 'No'} {one}"


def _seconds(run: LoggedRun) -> float:
    """Without the pauses between a stop and a resume."""
    total = 0.0
    for first, end in itertools.pairwise([0, *run.starts, len(run.steps)]):
        if times := [step.pace.time for step in run.steps[first:end] if step.pace]:
            total += times[-1] - times[0]
    return total


def _duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"
