import base64
import json
import math

import numpy as np
import pytest

import guarded
from guarded.files.runlog import lines
from guarded.files.runlog.reading import read_log
from guarded.files.runlog.summary import summarise


def summary_of(tmp_path, *text):
    (path := tmp_path / "run.jsonl").write_text("".join(text))
    return summarise(read_log(str(path), lambda done, total: None))


def step(number, *norms, loss=1.0):
    norm = math.hypot(*norms)
    return lines.step(number, loss, norm, 1.0, not math.isfinite(norm), norms)


def fault(number):
    return lines.fault(guarded.Fault(phase="forward", kind="nan", step=number))


def norms_of(data):
    return np.frombuffer(base64.b64decode(data["heat"]), "<f4").reshape(len(data["start"]), -1)


def test_a_long_run_is_small_keeps_its_spikes_and_shows_where_the_blow_up_began(tmp_path):
    def norms(i):
        if i == 30_000:
            return math.nan, math.nan
        late, early = (8.0 ** max(0, i - start) if i < 30_000 else 1 for start in (29_996, 29_989))
        return (3.0 if i == 12_345 else 1.0) * late, 0.01 * early

    steps = [step(i, *norms(i), loss=0.5 if i == 777 else 1.0) for i in range(40_000)]
    data, [placed] = summary_of(tmp_path, lines.modules("ab"), *steps, fault(30_000))
    assert len(data["start"]) < 8500
    assert len(json.dumps(data)) < 1_000_000
    assert sum(data["count"]) == 40_000
    assert min(filter(None, data["loss"]["low"])) == 0.5
    assert norms_of(data)[np.searchsorted(data["start"], 12_345, "right") - 1] == pytest.approx(
        [3, 0.01], rel=0.002
    )
    at_fault = data["step"].index(30_000)
    assert data["count"][at_fault - 90 : at_fault + 30] == [1] * 120
    assert data["skips"][at_fault] == data["norm"]["nan"][at_fault] == sum(data["skips"]) == 1
    assert (placed.position, placed.rise) == (30_000, ("b", 29_990))


def test_a_fault_without_a_build_up_names_no_module(tmp_path):
    steps = [step(i, 1 + i % 3, 2.0) for i in range(50)]
    _, [placed] = summary_of(
        tmp_path, lines.modules("ab"), *steps, step(50, math.nan, 1), fault(50)
    )
    assert placed.rise is None


def test_an_abandoned_attempt_stays_in_view(tmp_path):
    data, placed = summary_of(
        tmp_path,
        *[lines.start(0), lines.modules("a"), *(step(i, 1.0) for i in range(10)), fault(9)],
        *[lines.start(0), lines.modules("ba"), *(step(i, 4.0, 2.0) for i in (5, 6, 7)), fault(6)],
    )
    assert data["step"] == [*range(10), 5, 6, 7]
    assert data["start"] == list(range(13))
    assert (data["attempts"], data["resumes"]) == ([[0, 0], [10, 5]], [10])
    assert [fault.position for fault in placed] == [9, 11]
    assert norms_of(data)[-1].tolist() == [2, 4]
