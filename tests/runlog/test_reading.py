import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest

from guarded.runlog import lines
from guarded.runlog.reading import read_log
from guarded.runlog.summary import Timeline

SAMPLES = Path(__file__).parent / "samples"
TEXT = (SAMPLES / "version1.jsonl").read_text()
RECORDS = [json.loads(line) for line in TEXT.splitlines()]


def read(tmp_path, content):
    path = tmp_path / "run.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log(path, lambda done, total: None)


def assert_is_the_sample(history):
    assert list(history.steps) == [0, 1, 2, 3, 2, 3]
    assert np.array_equal(history.loss, [4, 3, math.nan, 2.5, 2.75, math.nan], equal_nan=True)
    assert list(history.has_loss) == [1, 1, 1, 1, 1, 0]
    assert list(history.clip) == [1, 0.5, 1, 1, 1, 1]
    assert list(history.skipped) == [0, 0, 1, 0, 0, 0]
    assert list(history.modules) == ["embed", "tête"]
    assert history.blocks[0].norms[1:3, 1].tolist() == [2, math.inf]
    [fault] = history.faults
    assert (fault.step, fault.module, fault.sources[0].text[2]) == (2, "tête", "    return x.log()")
    assert (history.starts, history.lost, history.unreadable) == ([0, 4], 7, [])


@pytest.mark.parametrize("version", range(1, lines.VERSION + 1))
def test_each_format_version_still_opens(tmp_path, version):
    assert_is_the_sample(read(tmp_path, (SAMPLES / f"version{version}.jsonl").read_bytes()))


def test_health_and_alerts_belong_to_the_attempt_that_logged_them(tmp_path):
    history = read(tmp_path, (SAMPLES / "version2.jsonl").read_bytes())
    assert list(history.figures) == [("headroom", "tête"), ("weight_norm", "embed")]
    assert [list(record.values) for record in history.health] == [[8, 1.5], [4]]
    assert list(map(Timeline(history).entry_of, [*history.health, *history.alerts])) == [0, 4, 4]
    assert (history.alerts[0].module, history.alerts[0].measure) == ("tête", "headroom")


@pytest.mark.parametrize(
    "figures", ['{"a":1}', '{"a":{"b":"x"}}', '{"a":{"b":null}}', '{"a":{"b":[1]}}', "{]}"]
)
def test_a_damaged_health_record_is_left_out(tmp_path, figures):
    history = read(tmp_path, f'{TEXT}{{"type":"health","step":3,"figures":{figures}}}\n')
    assert (history.health, history.figures, history.unreadable) == ([], {}, [len(RECORDS) + 1])


SAVED_AGAIN = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "no last newline": TEXT.rstrip(),
    "blank lines and spaces": "\n" + TEXT.replace("\n", "  \n\n\t"),
    "byte order mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "zeros from a crash": TEXT + "\0" * 100,
    "joined lines": TEXT.replace("\n", " "),
    "sorted keys": "\n".join(json.dumps(r, sort_keys=True, ensure_ascii=False) for r in RECORDS),
    "formatted": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "formatted as a list": json.dumps(RECORDS, indent=4),
    "bare NaN": TEXT.replace('"NaN"', "NaN").replace('"Infinity"', "Infinity"),
    "a later field": TEXT.replace('"skipped"', '"epoch":1,"skipped"'),
    "gzip": gzip.compress(TEXT.encode()),
}


@pytest.mark.parametrize("name", SAVED_AGAIN)
def test_a_log_that_was_saved_again_reads_the_same(tmp_path, name):
    history = read(tmp_path, SAVED_AGAIN[name])
    assert_is_the_sample(history)
    assert not history.cut_off


def test_a_log_cut_anywhere_keeps_its_whole_lines(tmp_path):
    for length in range(TEXT.index("\n"), len(TEXT), 7):
        history = read(tmp_path, TEXT[:length])
        whole = [line for line in TEXT[:length].splitlines() if line in TEXT.splitlines()]
        assert len(history.steps) == sum('"type":"step"' in line for line in whole)
        assert history.cut_off == (len(whole) < len(TEXT[:length].splitlines()))
        assert not history.unreadable


@pytest.mark.parametrize(
    "damage",
    [
        '{"type":"step","st',
        "{",
        "17",
        TEXT.splitlines()[2].replace('"step",', '"Step",'),
        '{"type":"step"}',
        TEXT.splitlines()[2].replace("0.8", "O.8"),
    ],
)
def test_a_damaged_line_is_named_and_the_rest_is_read(tmp_path, damage):
    rows = TEXT.splitlines()
    history = read(tmp_path, "\n".join([*rows[:3], damage, *rows[3:]]))
    assert (history.unreadable, len(history.steps)) == ([4], 6)


def test_a_stray_last_line_is_not_taken_for_a_cut(tmp_path):
    history = read(tmp_path, TEXT + "```\n")
    assert (history.cut_off, history.unreadable) == (False, [13])


def test_the_tail_of_a_log_opens(tmp_path):
    history = read(tmp_path, TEXT.splitlines()[-1])
    assert list(history.steps) == [3]
    assert list(history.modules) == ["(unnamed module 0)", "(unnamed module 1)"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ('{"loss": 1.0}\n', "none of its lines"),
        (bytes(range(256)), "none of its lines"),
        (b"PK\x03\x04guarded-fault.json", "guarded replay"),
        (TEXT.replace('"version":1', '"version":99'), "version 99, which is newer"),
    ],
)
def test_other_files_get_a_clear_message(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_line_that_never_ends_is_refused(tmp_path):
    with open(tmp_path / "run.jsonl", "wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="a line of over"):
        read_log(str(tmp_path / "run.jsonl"), lambda *_: None)


@pytest.mark.parametrize("piece", ["1 ", '{"type" ', '{"text": "a"}\n'])
def test_a_large_foreign_file_is_refused_from_its_start(tmp_path, piece):
    with pytest.raises(ValueError, match="none of its lines is a record"):
        read(tmp_path, piece * 500_000 + ("" if piece.startswith('{"type') else TEXT))
