import gzip
import json
import math
from pathlib import Path

import pytest

from guarded.files.runlog import lines
from guarded.files.runlog.reading import read_log
from guarded.files.runlog.summary import Timeline

SAMPLES = Path(__file__).parent / "samples"
TEXT = (SAMPLES / "version1.jsonl").read_text()
RECORDS = [json.loads(line) for line in TEXT.splitlines()]


def read(tmp_path, content, name="run.jsonl"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log(str(path), lambda done, total: None)


def assert_is_the_sample(run):
    steps, loss, _, clip, skipped, norms, _ = zip(*run.steps, strict=True)
    assert steps == (0, 1, 2, 3, 2, 3)
    assert list(map(str, loss)) == ["4.0", "3.0", "nan", "2.5", "2.75", "None"]
    assert clip == (1, 0.5, 1, 1, 1, 1)
    assert skipped == (0, 0, 1, 0, 0, 0)
    assert list(run.modules["grad_norm"]) == ["embed", "tête"]
    assert [step.values[1] for step in norms[1:3]] == [2, math.inf]
    [fault] = [event for event in run.events if event.kind not in ("alert", "rewind")]
    assert (fault.step, fault.module, fault.sources[0].text[2]) == (2, "tête", "    return x.log()")
    assert (run.starts, run.lost, run.unreadable) == ([0, 4], 7, [])


@pytest.mark.parametrize("version", range(1, lines.VERSION + 1))
def test_each_format_version_still_opens(tmp_path, version):
    assert_is_the_sample(read(tmp_path, (SAMPLES / f"version{version}.jsonl").read_bytes()))


def test_version_3_has_times_rates_rewinds_and_an_end(tmp_path):
    run = read(tmp_path, (SAMPLES / "version3.jsonl").read_bytes())
    assert [step.pace.lr for step in run.steps[:3]] == [0.001, 0.002, None]
    assert [step.pace[1:] for step in run.steps[4:]] == [(0.002, 1, False), (0.002, 0.25, True)]
    assert run.steps[1].pace.time - run.steps[0].pace.time == 0.5
    rewind = run.events[-1]
    assert (rewind.action, rewind.step, rewind.to, rewind.module) == ("back", 3, 2, "tête")
    assert rewind.details == (("reason", "the loss rose"), ("first", "tête"))
    assert run.end == ("error", "KeyError: 'labels'")


def test_health_and_alerts_belong_to_the_attempt_that_logged_them(tmp_path):
    run = read(tmp_path, (SAMPLES / "version2.jsonl").read_bytes())
    assert (list(run.modules["headroom"]), list(run.modules["weight_norm"])) == (
        ["tête"],
        ["embed"],
    )
    values = [{f.measure: list(f.values) for f in record.figures} for record in run.health]
    assert values == [{"headroom": [8], "weight_norm": [1.5]}, {"headroom": [4]}]
    alert = run.events[-1]
    assert list(map(Timeline(run).index_of, [*run.health, alert])) == [0, 4, 4]
    assert (alert.kind, alert.module, alert.measure) == ("alert", "tête", "headroom")


@pytest.mark.parametrize(
    "figures", ['{"a":1}', '{"a":{"b":"x"}}', '{"a":{"b":null}}', '{"a":{"b":[1]}}', "{]}"]
)
def test_a_damaged_health_record_is_left_out(tmp_path, figures):
    run = read(tmp_path, f'{TEXT}{{"type":"health","step":3,"figures":{figures}}}\n')
    assert (run.health, list(run.modules), run.unreadable) == ([], ["grad_norm"], [13])


SAVED_AGAIN = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "no last newline": TEXT.rstrip(),
    "blank lines and spaces": "\n" + TEXT.replace("\n", "  \n\n\t"),
    "byte order mark": TEXT.encode("utf-8-sig"),
    "sorted keys": "\n".join(json.dumps(r, sort_keys=True, ensure_ascii=False) for r in RECORDS),
    "bare NaN": TEXT.replace('"NaN"', "NaN").replace('"Infinity"', "Infinity"),
    "a later field": TEXT.replace('"skipped"', '"epoch":1,"skipped"'),
}


@pytest.mark.parametrize("name", SAVED_AGAIN)
def test_a_log_that_was_saved_again_reads_the_same(tmp_path, name):
    run = read(tmp_path, SAVED_AGAIN[name])
    assert_is_the_sample(run)
    assert not run.cut_off


def test_a_gzipped_log_opens_also_when_its_end_is_missing(tmp_path):
    packed = gzip.compress(TEXT.encode())
    assert_is_the_sample(read(tmp_path, packed, "run.jsonl.gz"))
    assert read(tmp_path, packed[:-20], "run.jsonl.gz").cut_off


def test_zeros_from_a_crash_cost_no_step(tmp_path):
    run = read(tmp_path, TEXT + "\0" * 100)
    assert_is_the_sample(run)
    assert run.cut_off


def test_a_log_cut_anywhere_keeps_its_whole_lines(tmp_path):
    for length in range(TEXT.index("\n"), len(TEXT), 7):
        run = read(tmp_path, TEXT[:length])
        whole = [line for line in TEXT[:length].splitlines() if line in TEXT.splitlines()]
        assert len(run.steps) == sum('"type":"step"' in line for line in whole)
        assert run.cut_off == (len(whole) < len(TEXT[:length].splitlines()))
        assert not run.unreadable


@pytest.mark.parametrize(
    "damage",
    [
        '{"type":"step","st',
        "{",
        "17",
        "[" * 5000,
        TEXT.splitlines()[2].replace('"step",', '"Step",'),
        '{"type":"step"}',
        TEXT.splitlines()[2].replace("0.8", "O.8"),
    ],
)
def test_a_damaged_line_is_named_and_the_rest_is_read(tmp_path, damage):
    rows = TEXT.splitlines()
    run = read(tmp_path, "\n".join([*rows[:3], damage, *rows[3:]]))
    assert (run.unreadable, len(run.steps)) == ([4], 6)


def test_a_stray_last_line_is_not_taken_for_a_cut(tmp_path):
    run = read(tmp_path, TEXT + "```\n")
    assert (run.cut_off, run.unreadable) == (False, [13])


def test_the_tail_of_a_log_opens(tmp_path):
    run = read(tmp_path, TEXT.splitlines()[-1])
    assert [step.step for step in run.steps] == [3]
    assert list(run.modules["grad_norm"]) == ["(unnamed module 0)", "(unnamed module 1)"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ('{"loss": 1.0}\n', "none of its lines"),
        (bytes(range(256)), "none of its lines"),
        (TEXT.encode("utf-16"), "UTF-16"),
        (gzip.compress(TEXT.encode(), mtime=0), "gzip"),
        (json.dumps(RECORDS, indent=2), "none of its lines"),
        (b"PK\x03\x04guarded-fault.json", "guarded replay"),
        (TEXT.replace('"version":1', '"version":99'), "version 99, which is newer"),
    ],
)
def test_other_files_get_a_clear_message(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_log_with_too_many_figures_is_refused(tmp_path):
    with pytest.raises(ValueError, match="over 100,000 different figures"):
        read(tmp_path, lines.health(0, {("headroom", str(n)): 1.0 for n in range(100_001)}))


def test_a_line_that_never_ends_is_refused(tmp_path):
    with open(tmp_path / "run.jsonl", "wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="a line of over"):
        read_log(str(tmp_path / "run.jsonl"), lambda *_: None)


@pytest.mark.parametrize("piece", ["1 ", '{"type" ', '{"text": "a"}\n'])
def test_a_large_foreign_file_is_refused_from_its_start(tmp_path, piece):
    with pytest.raises(ValueError, match="none of its lines is a record"):
        read(tmp_path, piece * 500_000 + (TEXT if piece.endswith("\n") else ""))
