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

    ActionChains(browser, 0).move_to_element_with_offset(element, 0, down).perform()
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
    assert "head: 1, \N{MULTIPLICATION SIGN}1 its early level" in find("#tip").text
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


def steps_of(losses, norms=lambda step: [1.0], first=0):
    return [lines.step(i, loss, 1.0, 1.0, False, norms(i)) for i, loss in enumerate(losses, first)]


def rewind(step, to, module):
    fields = {"action": "back", "reason": "loss", "step": step, "to": to, "modules": [module]}
    return lines.rewind(fields, f"Rewound at step {step}\n  first    {module}", 0)


def test_the_page_opens_with_how_the_run_ended_and_shows_rewinds_and_the_rate(browser, show):
    alert = guarded.Alert(MARKUP, "loss", 130, 50.0)
    text = [lines.modules(["embed", MARKUP])]
    for step, loss in enumerate([4] * 20 + [2] * 100 + [50] * 20 + [1.5] * 60):
        pace = lines.Pace(60.0 * step, 0.01, 0.25 if step >= 140 else 1, 140 <= step < 144)
        text.append(lines.step(step, loss, 1.0, 1.0, False, [1.0, 1.0], pace))
    text += [lines.alert(dataclasses.asdict(alert), str(alert), 0), rewind(140, 100, MARKUP)]
    find = show(*text, lines.end("error", ValueError(MARKUP)))
    assert find("#top + #ending.bad h2").text == "The run ended with an error after step 199."
    for words in ("from 4 to 1.5", "1 rewind was made", "3 h 19 min", f"ValueError: {MARKUP}"):
        assert words in find("#ending").text
    assert [find(s).text for s in ("#total-rewinds", "#rewinds dd")] == ["1", MARKUP]
    assert find("#figure-module").text == MARKUP  # the alert's, though the loss has no heat map
    assert browser.find_elements("css selector", "img") == []
    find("#whole").click()
    undone = painted(browser, "norm", 0.03, "true")
    assert (min(undone), max(undone)) == pytest.approx((0.5, 0.7), abs=0.01)
    assert "learning rate 0.0025\nrate factor 0.25" in press(browser, "END")
    assert "rate 0.01\ntaken back by a rewind" in press(browser, "SHIFT", *["LEFT"] * 6)


def test_a_loss_that_grew_a_hundredfold_is_not_green_even_without_an_alert(browser, show):
    def norms(step):
        return [1000.0 if step >= start else 1.0 for start in (120, 350)]

    find = show(lines.modules(["early", "late"]), *steps_of([2] * 150 + [228] * 250, norms))
    assert find("#ending.bad h2").text == "The loss ended well above its best, at step 399."
    assert "The loss had risen to 228" in find("#first").text
    assert not find("#rate").is_displayed()
    find("#whole").click()
    # The module that diverged first spent most of the run there, and must still look hot.
    for height, start in ((0.25, 120), (0.75, 350)):
        hot = painted(browser, "heat", height, "red > blue + 60")
        assert (min(hot), max(hot)) == pytest.approx((start / 400, 1), abs=0.01)
        assert painted(browser, "heat", height, "blue > red + 30") == []


def test_before_names_no_module_whose_norm_was_falling(show):
    def norms(step):
        return [1 + 1e6 * 0.5**step, 1.0 if step < 90 else 2.0 ** (step - 88)]

    fault = lines.fault(guarded.Fault("forward", "nan", step=99))
    find = show(lines.modules(["falling", "rising"]), *steps_of([1] * 100, norms), fault)
    assert "the norm of rising rose first, at step 90" in find(".fault").text


def press(browser, *keys):
    """Presses keys in the charts, and gives the text of the tip."""
    from selenium.webdriver import Keys

    browser.find_element("id", "plots").send_keys(*(getattr(Keys, key, key) for key in keys))
    return browser.find_element("id", "tip").text


def counting():
    """A run in which the loss tells the step, and the norm tells the module."""
    return [lines.modules("abc"), *steps_of(range(0, -100, -1), lambda step: [1.0, 2.0, 3.0])]


def test_the_keys_read_steps_and_choose_modules(browser, show):
    from selenium.webdriver import ActionChains, Keys

    find = show(*counting())
    ActionChains(browser).send_keys(Keys.TAB).perform()
    assert (find("#tip").text[:7], find("#key-help").is_displayed()) == ("step 0\n", True)
    assert press(browser, "RIGHT", "RIGHT", "SHIFT", "RIGHT").startswith("step 12\nloss -12\n")
    assert "\nb: 2," in press(browser, "DOWN", "DOWN", "DOWN", "UP")
    assert find("#figure-module").text == "b"
    assert press(browser, "+", "+", "END", "LEFT").startswith("step 98\n")
    assert find("#range").text == "Steps 75 to 99"
    assert press(browser, "ESCAPE") == ""
    find("#module").send_keys(Keys.DOWN)
    assert (find("#figure-module").text, find(".chosen").text) == ("c", "c")


def test_on_a_phone_the_plots_are_wide_and_a_finger_reads_chooses_and_zooms(browser, show):
    def touch(selector, *stops, down=0.5):
        box = browser.execute_script(
            """arguments[0].scrollIntoView({ block: "center" });
            const { left, top, height } = arguments[0].getBoundingClientRect();
            return { left: left + LEFT, top, height, width: plotWidth() };""",
            find(selector),
        )
        for number, stop in enumerate(stops):
            point = {"x": box["left"] + stop * box["width"], "y": box["top"] + down * box["height"]}
            event = {"type": "touchMove" if number else "touchStart", "touchPoints": [point]}
            browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    phone = {"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        find = show(*counting())
        assert browser.execute_script("return plotWidth()") >= 300
        assert browser.execute_script("return document.documentElement.scrollWidth") == 390
        touch("#loss", 0.255)
        assert find("#tip").text.startswith("step 25\nloss -25\n")
        touch("#heat", 0.905, down=0.9)
        assert find("#figure-module").text == "c"
        assert "\nc: 3," in find("#tip").text
        assert 0 <= find("#tip").rect["x"] <= 390 - find("#tip").rect["width"]
        touch("#norm", 0.2, 0.4, 0.6)
        assert find("#range").text == "Steps 20 to 59"
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_after_back_the_menus_name_what_is_drawn(browser, show):
    find = show(*counting(), lines.health(0, {("headroom", "b"): 8.0}))
    find("#measure option:last-child").click()
    find("#colouring option:last-child").click()
    # A page with this listener is loaded anew, as any is once the browser has dropped it.
    browser.execute_script("addEventListener('unload', () => {})")
    browser.get("about:blank")
    browser.back()
    assert find("#measure :checked").text == find("#figure-measure").text
    assert find("#module :checked").text == find("#figure-module").text
    assert (find("#colouring").get_property("value") == "relative") == (
        "1000" in find("#scale").text
    )


def test_a_resumed_run_names_the_steps_of_both_attempts(show):
    find = show(*steps_of([1] * 100, first=756), lines.start(0), *steps_of([1] * 21))
    assert find("#range").text == "Steps 756 to 855, and 0 to 20 after a resume"


def test_among_many_modules_a_click_opens_the_row_of_its_label(browser, show):
    from selenium.webdriver import ActionChains

    def norms(step):
        return [1e4 if (row, step) == (200, 19) else 1.0 for row in range(288)]

    find = show(lines.modules([f"m{row}" for row in range(288)]), *steps_of([1] * 20, norms))
    for row, right in ((3, 0), (151, 500), (287, 500)):  # on the label, and in the map beside it
        label = find(f"#modules div:nth-child({row + 1})")
        browser.execute_script("arguments[0].scrollIntoView({ block: 'center' })", label)
        ActionChains(browser, 0).move_to_element_with_offset(label, right, 0).click().perform()
        assert label.text == find("#figure-module").text == f"m{row}"
    assert painted(browser, "overview", 200 / 288, "red > blue + 60")


def test_the_tip_rounds_once_and_a_norm_of_zero_lies_lowest(browser, show):
    norms = [1.237, 1e4, 0.0, 0.0, 300.0]
    text = [lines.step(i, 2.000499, norm, 1.0, False, [norm, 0.0]) for i, norm in enumerate(norms)]
    show(lines.modules("ab"), *text)
    assert "loss 2\nnorm 1.237\na: 1.237," in press(browser, "HOME")
    # On the logarithmic scale, only the steps with a norm of 0 reach the lowest line.
    lowest = painted(browser, "norm", 100 / 110, "green > red + 60")
    assert (min(lowest), max(lowest)) == pytest.approx((0.5, 0.7), abs=0.02)
    assert press(browser, "DOWN").endswith("b: 0")
    assert painted(browser, "figure", 100 / 110, "blue > green + 60")
    assert min(painted(browser, "heat", 0.75, "blue > red + 60")) == 0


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


def test_a_rewind_that_all_ranks_logged_is_shown_once(tmp_path):
    for name, module in (("run.jsonl", "a"), ("run.rank1.jsonl", "b")):
        (tmp_path / name).write_text("".join([*steps_of([1] * 9), rewind(5, 2, module)]))
    page, _ = make_page(tmp_path / "run.jsonl")
    assert (page.count("<article"), 'id="total-rewinds">1<' in page) == (1, True)


def test_a_spike_has_the_samples_of_the_rank_that_it_came_from(tmp_path):
    steps = [lines.step(i, 1.0, 1.0, 1.0, False, []) for i in range(9)]
    for name, samples in (("run.jsonl", ()), ("run.rank1.jsonl", (7,))):
        rows = (("samples", "row 7 of the batch"),) if samples else ()
        spike = guarded.Fault("backward", "spike", step=2, rank=1, samples=samples, details=rows)
        (tmp_path / name).write_text("".join([*steps, lines.fault(spike)]))
    page, _ = make_page(tmp_path / "run.jsonl")
    assert (page.count("<article"), "row 7" in page) == (1, True)
