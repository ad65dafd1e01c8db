"""The instruments of the benchmark, on quantities that are known."""

import dataclasses
import io
import json

import pytest
import torch

import guarded
from benchmarks import counting, plan, variants, workloads
from benchmarks.job import Job, Line
from benchmarks.sections import late
from guarded.measuring import timing

TINY = Job("steps", "mlp", tuple(variants.VARIANTS), size="tiny", inner="aot_eager")


def rows_of(line):
    messages = map(json.loads, line.out.getvalue().splitlines())
    rows = {}
    for row in (message["row"] for message in messages if "row" in message):
        rows.setdefault(row["variant"], {}).update(row)
    return rows


def run_section(section, workload, monkeypatch):
    jobs = plan.jobs_for(TINY, [section], ["mlp"], [None], 0)
    job = next(job for job in jobs if job.workload == workload)
    monkeypatch.setattr("sys.stdin", io.StringIO("0\n"))
    line = Line(job, io.StringIO())
    plan.SECTIONS[section](job, line)
    rows = rows_of(line)
    assert [row["traceback"] for row in rows.values() if "failed" in row] == []
    return rows


@pytest.mark.parametrize(
    ("count", "low", "high"), [(1, 1, 1), (6, 1, 6), (10, 2, 9), (20, 6, 15), (100, 40, 61)]
)
def test_the_interval_is_that_of_the_binomial_tables(count, low, high):
    samples = range(count, 0, -1)
    assert timing.median_with_interval(samples) == [(count + 1) / 2, low, high]


def test_ratios_pair_times_of_one_round_so_drift_cancels():
    base = {number: 1.0 + number for number in range(40)}
    measures = timing.compare(base, {number: 1.01 * base[number] for number in range(0, 40, 4)})
    assert measures["ratio"] == pytest.approx([1.01] * 3)
    assert measures["pairs"] == 10


def test_work_that_only_some_steps_do_shows_in_the_mean():
    base = dict.fromkeys(range(50), 1.0)
    measures = timing.compare(base, {**base, 7: 2.0})
    assert (measures["ratio"][0], measures["mean_ratio"]) == (1, 1.02)


def test_a_contender_that_fails_midway_leaves_the_others():
    lives = iter(range(3))
    contenders = [
        timing.Contender("base", lambda: None),
        timing.Contender("mortal", lambda: next(lives)),
        timing.Contender("other", lambda: None),
    ]
    line = Line(TINY, io.StringIO())
    assert list(timing.race(contenders, 0, "cpu", line.fail)) == ["base", "other"]
    assert "StopIteration" in rows_of(line)["mortal"]["failed"]


def test_a_compile_during_the_timing_is_an_error():
    lengths = iter([2] * 5 + [3] * 100)
    function = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    contender = timing.Contender("base", lambda: function(torch.ones(next(lengths))))
    with pytest.raises(RuntimeError, match="compiled while steps were timed"):
        timing.race([contender], 0, "cpu")


def test_a_variant_that_is_silently_unguarded_is_found_out():
    workload = workloads.load(TINY)
    before = [parameter.clone() for parameter in workload.model.parameters()]
    plain, guard = (variants.compiled_step(workload, TINY, level) for level in (None, "standard"))
    variants.verify("standard", guard, workload)
    variants.verify("plain", plain, workload)
    with pytest.raises(RuntimeError, match="did not notice"):
        variants.verify("standard", plain, workload)
    with pytest.raises(guarded.NonFiniteError):
        variants.verify("plain", guard, workload)
    assert all(map(torch.equal, before, workload.model.parameters()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_memory_reads_and_kernels_of_a_known_step(device):
    workload = workloads.Workload(torch.nn.Identity(), torch.ones(1024)).on(device)

    def allocate():
        (workload.inputs + 1).view(2, -1).exp()

    assert counting.peak_bytes(allocate, workload, device) == 3 * 4096
    counts = counting.reads_and_kernels(allocate, device, generated=0)
    assert (counts["reads"], counts["kernels"]) == (0, 2)
    assert counting.reads_and_kernels(workload.inputs[0].item, device, generated=0)["reads"] == 1


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_each_workload_is_healthy_and_one_graph(name):
    if name == "distilgpt2":
        pytest.importorskip("transformers")
    job = dataclasses.replace(TINY, workload=name)
    workload = workloads.load(job)
    call = torch.compile(workload.model, backend="eager", fullgraph=True)
    assert workload.stepper(call, job)().isfinite().all()


def test_steps(monkeypatch):
    rows = run_section("steps", "mlp", monkeypatch)
    assert set(rows) == set(variants.VARIANTS) - {"nan_asserts"}
    assert all(row["verified"] for row in rows.values())
    reads = {name: rows[name]["reads"] for name in ("plain", "standard", "loss_check", "hooks")}
    assert reads == {"plain": 0, "standard": 0, "loss_check": 2, "hooks": 5}
    assert rows["again"]["peak"] == 1


@pytest.mark.parametrize(("section", "workload"), [("optimizer", "dense"), ("protect", "mlp")])
def test_protected_optimizers_are_seen_to_skip(section, workload, monkeypatch):
    rows = run_section(section, workload, monkeypatch)
    assert set(rows) == {"stock", "again", "bare", "protected", "reuse_norm"}
    assert rows["protected"]["verified"]
    assert rows["reuse_norm"]["verified"]


@pytest.mark.parametrize(
    ("section", "workload", "variant"),
    [("default", "mlp", "guard"), ("blocks", "mlp", "guard"), ("routes", "Muon", "late")],
)
def test_the_other_protected_set_ups(section, workload, variant, monkeypatch):
    rows = run_section(section, workload, monkeypatch)
    assert set(rows) == {"stock", "protected", variant, *["spikes"] * (section == "default")}
    assert rows["protected"]["verified"]
    assert rows[variant]["peak"] > 0


def test_memory_by_blocks(monkeypatch):
    row = run_section("memory", "mlp", monkeypatch)["standard"]
    assert row["verified"]
    assert row["peak_late"] >= row["peak"] >= 1


def test_host_time_counts_two_graph_calls_in_training(monkeypatch):
    row = run_section("host", "training", monkeypatch)["standard"]
    assert row["per_call_us"] == [value / 2 for value in row["added_us"]]


@pytest.mark.parametrize("workload", late.WORKLOADS)
def test_steps_that_are_all_host_work(workload, monkeypatch):
    rows = run_section("late", workload, monkeypatch)
    assert rows["plain"]["ratio"] == [1, 1, 1]
    assert (rows["standard"]["pairs"], rows["standard"]["verified"]) == (timing.LEAST_ROUNDS, True)


def test_faults_are_timed_to_an_exact_report(monkeypatch):
    rows = run_section("fault", "gpt", monkeypatch)
    assert {name: row["exact"] for name, row in rows.items()} == {"forward": True, "backward": True}


@pytest.mark.parametrize("workload", ["layers", "parameters", "nodes"])
def test_scaling_compares_ten_times_the_size(workload, monkeypatch):
    rows = run_section("scaling", workload, monkeypatch)
    assert 7 < rows["10x"]["count"] / rows["1x"]["count"] <= 10.1
