"""What the page says about how a run ended."""

import math

import numpy as np
import pytest

from guarded.files.runlog import lines
from guarded.files.runlog.ending import ending_of
from guarded.files.runlog.reading import read_log
from guarded.files.runlog.summary import Timeline

EXIT = lines.end("exit")
FALLING = 2 + 2 * np.exp(-np.arange(400) / 50)


@pytest.fixture
def ending(tmp_path):
    def ending(*text):
        (path := tmp_path / "run.jsonl").write_text("".join([lines.start(0), *text]))
        run = read_log(str(path), lambda done, total: None)
        mood, headline, sentences = ending_of(run, Timeline(run))
        return mood, " ".join([headline, *sentences])

    return ending


def steps(losses, first=0, **pace):
    return "".join(
        lines.step(i, loss, 1.0, 1.0, loss != loss, [], lines.Pace(10.0 * i, 0.1, **pace))
        for i, loss in enumerate(losses, first)
    )


def rewind(action, step, to):
    fields = {"action": action, "reason": "loss", "step": step, "to": to, "modules": []}
    return lines.rewind(fields, f"{action} at {step}", 0)


HEALTHY = {
    "noisy": lambda draw, trend: trend + draw.normal(0, 0.5, len(trend)),
    "flat": lambda draw, trend: draw.normal(1, 0.3, len(trend)),
    "heavy tails": lambda draw, trend: (trend - 1.9) * draw.lognormal(0, 1.5, len(trend)),
    "about zero": lambda draw, trend: draw.normal(0, 0.01, len(trend)),
    "negative": lambda draw, trend: trend - 5 + draw.normal(0, 0.1, len(trend)),
    "a last bad batch": lambda draw, trend: [*trend, 1e6],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_calm(ending, name):
    for seed, count in enumerate([40, 100, 300, 1000, 3000]):
        trend = 2 + 2 * np.exp(-8 * np.arange(count) / count)
        mood, text = ending(steps(HEALTHY[name](np.random.default_rng(seed), trend)), EXIT)
        assert mood == "calm", text


@pytest.mark.parametrize(
    "losses",
    [
        [*FALLING, *np.geomspace(2, 228, 300)],
        [*FALLING, *[3.4] * 50],
        [*FALLING, 20, 200, 300, 400],
        [*(FALLING - 5), *[-1] * 50],
        [*np.geomspace(1000, 1, 64), *[100] * 32],
        np.geomspace(1, 100, 12),
    ],
    ids=["slowly", "a little", "at the last moment", "negative", "below its start", "short"],
)
def test_a_loss_that_rose_is_told(ending, losses):
    mood, text = ending(steps(losses), EXIT)
    assert (mood, text[:34]) == ("bad", "The loss ended well above its best")


def test_a_loss_that_came_down_again_is_not_calm(ending):
    assert ending(steps([*FALLING, *[200] * 40, *FALLING]), EXIT)[0] == "mixed"


def test_steps_that_a_rewind_took_back_do_not_count(ending):
    text = [steps([4] * 16 + [2] * 80 + [50] * 32), rewind("back", 128, 80)]
    text += [steps([2] * 4, 128, is_test=True), steps([2] * 2, 132, rate_factor=0.25), EXIT]
    mood, said = ending(*text)
    assert mood == "mixed"
    assert said.startswith("The run reached step 133. The loss went from 4 to 2; its best was 2,")
    assert "1 rewind was made. The learning rate ended at 0.25 times the one set." in said


def test_new_data_has_a_level_of_its_own(ending):
    text = [steps([2] * 96 + [5] * 32), rewind("back", 128, 80), steps([6] * 4, 128, is_test=True)]
    mood, said = ending(*text, rewind("forward", 132, 128), steps([5] * 64, 132), EXIT)
    assert (mood, "its best on the new data was 5" in said) == ("mixed", True)
    assert "1 rewind was made (1 undone, since the data had changed)" in said


def test_a_resume_leaves_the_abandoned_steps_and_the_pause_out(ending):
    text = [steps([4] * 16 + [2] * 80 + [50] * 32), rewind("give_up", 128, 80), EXIT]
    assert ending(*text)[1].startswith("The run gave up after step 127")
    mood, said = ending(*text, lines.start(0), steps([1.5] * 600, 90))
    assert (mood, "from 4 to 1.5" in said, "took 2 h 1 min" in said) == ("mixed", True, True)
    assert said.endswith("still going, or was killed.")


@pytest.mark.parametrize(
    ("text", "mood", "words"),
    [
        ([steps([None] * 9), EXIT], "calm", "No finite loss was logged. No step was skipped."),
        ([steps([1, 1, *[math.nan] * 3]), EXIT], "bad", "The last 3 steps were skipped"),
        ([steps([1]), lines.end("error", KeyError("x"))], "bad", "an error: KeyError: 'x'"),
        ([steps([1]), lines.end("sigterm")], "mixed", "stopped by SIGTERM"),
    ],
)
def test_other_endings(ending, text, mood, words):
    found, said = ending(*text)
    assert (found, words in said) == (mood, True), said


def test_an_older_log_is_not_said_to_lack_its_end(ending):
    mood, said = ending(lines.start(0).replace('"version":3', '"version":2'), steps(FALLING))
    assert (mood, "killed" in said) == ("calm", False)
