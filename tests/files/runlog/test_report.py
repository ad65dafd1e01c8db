"""The page, in a real browser."""

import dataclasses
import math
import os
import shutil

import pytest

import guarded
from guarded.files.runlog import lines
from guarded.files.runlog.report import page_of, read_run

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- $data &amp;"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=1280,1000"""


def make_page(log):
    run, notes = read_run(str(log), lambda done, total: None)
    return page_of(run, str(log), notes), notes


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS.split() + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(*text):
        (log := tmp_path / "run.jsonl").write_text(lines.start(0) + "".join(text))
        page = tmp_path / "run.html"
        page.write_text(make_page(log)[0], encoding="utf-8")
        browser.get(page.as_uri())
        return lambda selector: browser.find_element("css selector", selector)

    yield show
    assert [line for line in browser.get_log("browser") if line["level"] == "SEVERE"] == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def run_with_a_fault(tmp_path, count, at, name="head", source="    return x.log()"):
    (file := tmp_path / "model.py").write_text(f"def forward(x):\n{source}\n")
    path = ("path", f"{name} > loss")
    fault = guarded.Fault(
        "forward", "nan", "log", name, str(file), 2, step=at, exact=True, details=(path,)
    )
    text = [lines.modules(["embed", name])]
    for step in range(count):
        norm = math.nan if step == at else 1.0
        text.append(lines.step(step, 2 + math.sin(step), norm, 1.0, step == at, [1.0, norm]))
    return [*text, lines.fault(fault)]


def painted(browser, canvas, height, condition):
    """Where on one line of a canvas the pixels meet a condition, from 0 to 1 along the plot."""
    return browser.execute_script(
        f"""const canvas = document.getElementById("{canvas}"), found = [];
        const pen = canvas.getContext("2d");
        const line = pen.getImageData(0, canvas.height * {height}, canvas.width, 1);
        for (let x = 0; x < canvas.width; x++) {{
          const [red, green, blue, alpha] = line.data.slice(4 * x, 4 * x + 4);
          if (alpha && {condition}) found.push((x - LEFT) / plotWidth());
        }}
        return found;"""
    )


def hover(browser, element, down=0):
    from selenium.webdriver import ActionChains

    ActionChains(browser).move_to_element_with_offset(element, 0, down).perform()
    return ActionChains(browser)


def test_one_bad_step_among_many_shows_in_each_chart(browser, show, tmp_path):
    find = show(*run_with_a_fault(tmp_path, 20_000, at=15_000))
    assert [find(f"#total-{name}").text for name in ("steps", "skipped")] == ["20,000", "1"]
    assert find("#range").text == "Steps 14,904 to 15,031"
    find("#whole").click()
    reddish = "red > 150 && green < 110"
    for canvas, height in (("loss", 0.98), ("norm", 0.05), ("heat", 0.75)):
        marks = painted(browser, canvas, height, reddish)
        assert marks
        assert marks == pytest.approx([0.75] * len(marks), abs=0.004)
    assert painted(browser, "heat", 0.25, reddish) == []  # the module that stayed finite
    assert len(painted(browser, "loss", 0.5, "blue > red + 60")) > 500


def test_a_fault_shows_its_source_and_path_and_leads_to_its_step(browser, show, tmp_path):
    from selenium.webdriver import ActionChains

    find = show(*run_with_a_fault(tmp_path, 1000, at=600))
    assert find(".fault h3").text == "NaN born in the forward pass of log, step 600"
    assert (find(".culprit i").text, find(".culprit").text[1:].strip()) == ("2", "return x.log()")
    assert find(".path").text.split() == ["head", "loss"]
    find(".fault button").click()
    assert find("#range").text == "Steps 504 to 631"
    hover(browser, find("#heat"), down=10)
    assert "head: 1, \N{MULTIPLICATION SIGN}1 its median" in find("#tip").text
    find("#whole").click()
    assert find("#range").text == "Steps 0 to 999"
    ActionChains(browser).drag_and_drop_by_offset(find("#loss"), 100, 0).perform()
    first, last = map(int, find("#range").text.split()[1::2])
    assert 450 < first < 500 < last < 650
    find("#next").click()
    assert find("#range").text == "Steps 504 to 631"


def night(name="head"):
    """An alert at step 30,000, a spike at 40,000 and a NaN at 50,000."""
    alert = guarded.Alert(name, "headroom", 30_000, 2.0, (("cure", name),))
    spike = guarded.Fault("backward", "spike", module="embed", step=40_000, samples=(7, 2))
    events = {
        30_000: lines.alert(dataclasses.asdict(alert), str(alert), 0),
        40_000: lines.fault(spike),
        50_000: lines.fault(guarded.Fault("forward", "inf", "linear", name, step=50_000)),
    }
    yield lines.modules(["embed", name])
    for step in range(100_000):
        yield lines.step(step, 1.0, 1.0, 1.0, step in (40_000, 50_000), [1.0, 1.0])
        if step % 50 == 0:
            room = 2.0 if 29_950 <= step <= 50_000 else 4000.0
            yield lines.health(step, {("headroom", "embed"): 4000.0, ("headroom", name): room})
        yield events.get(step, "")


def test_the_page_opens_on_the_first_sign_of_trouble(browser, show):
    find = show(*night(MARKUP))
    assert [find(f"#total-{name}").text for name in ("alerts", "spikes", "faults")] == ["1"] * 3
    assert find("#range").text == "Steps 29,904 to 30,031"
    assert "first NaN or Inf came at step 50,000" in find("#first").text
    assert find("#figure-measure").text == "Headroom"
    for selector in ("#first", "#figure-module", "#alerts h3", "#alerts dd", ".chosen"):
        assert MARKUP in find(selector).get_property("textContent")
    assert browser.find_elements("css selector", "img") == []
    hot = painted(browser, "heat", 0.75, "red > blue + 60")
    assert (min(hot), max(hot)) == pytest.approx(((29_950 - 29_904) / 128, 1), abs=0.01)
    assert painted(browser, "heat", 0.25, "red > blue + 60") == []
    hover(browser, find("#heat"), down=10)
    assert f"{MARKUP}: 2," in find("#tip").get_property("textContent")

    assert "7, 2" in find("#spikes dl").text
    find("#spikes button").click()
    assert find("#range").text == "Steps 39,904 to 40,031"
    assert (find("#figure-measure").text, find("#figure-module").text) == ("Gradient norm", "embed")
    hover(browser, find("#heat"), down=10).click().perform()
    assert find("#figure-module").get_property("textContent") == MARKUP


def test_a_quiet_run_says_so_and_shows_all_its_steps(show):
    find = show(*(lines.step(step, 1.0, 1.0, 1.0, False, [1.0]) for step in range(500)))
    assert find("#first").text == "No alert, spike or fault was logged."
    assert find("#range").text == "Steps 0 to 499"


def test_names_and_source_stay_text(browser, show, tmp_path):
    find = show(*run_with_a_fault(tmp_path, 10, at=5, name=MARKUP, source=MARKUP))
    hover(browser, find("#heat"), down=10)
    for selector in ("#modules", "#tip", ".culprit", ".path", ".fault dd"):
        assert MARKUP in find(selector).get_property("textContent")
    assert browser.find_elements("css selector", "img") == []
    assert browser.title == "run.jsonl · guarded report"


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [lines.step(0, None, 0.0, 1.0, False, [])],
        [lines.step(i, math.nan, math.inf, 0.0, True, [math.inf]) for i in range(3)],
        [lines.step(i, -1e300 * (-1) ** i, 10.0**-i, 0.5, False, [0.0] * 700) for i in range(40)],
    ],
    ids=["no steps", "one step", "nothing finite", "extremes"],
)
def test_odd_logs_draw_without_errors(show, steps):
    find = show(*steps, '{"type":"step","st')
    assert find("#charts").is_displayed() == bool(steps)
    assert "cut off" in find(".note").text


def test_faults_of_other_ranks_and_repeats_are_gathered(tmp_path):
    def fault(step, rank):
        return lines.fault(guarded.Fault("forward", "nan", f"op{rank}", step=step, rank=rank))

    steps = [lines.step(i, 1.0, 1.0, 1.0, False, []) for i in range(9)]
    (tmp_path / "run.jsonl").write_text("".join([*steps, fault(2, 0), fault(4, 0)]))
    (tmp_path / "run.rank1.jsonl").write_text("".join([*steps, fault(2, 0), fault(7, 1)]))
    page, notes = make_page(tmp_path / "run.jsonl")
    assert (page.count("<article"), notes) == (2, [])
    assert 'id="total-faults">3<' in page
    assert "<code>op1</code>, step 7, rank 1" in page


def test_a_spike_has_the_samples_of_the_rank_that_it_came_from(tmp_path):
    steps = [lines.step(i, 1.0, 1.0, 1.0, False, []) for i in range(9)]
    for name, samples in (("run.jsonl", ()), ("run.rank1.jsonl", (7,))):
        rows = (("samples", "row 7 of the batch"),) if samples else ()
        spike = guarded.Fault("backward", "spike", step=2, rank=1, samples=samples, details=rows)
        (tmp_path / name).write_text("".join([*steps, lines.fault(spike)]))
    page, _ = make_page(tmp_path / "run.jsonl")
    assert (page.count("<article"), "row 7" in page) == (1, True)
