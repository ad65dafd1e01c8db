"""The headline figures, beside the targets of the project."""

import math
import statistics
from collections.abc import Iterator

from benchmarks.results import Results, Row, select

HOST_BOUND = "mlp"  # it shows the cost of a call, not of a model, and stays out of the means
_SHORT_MS = 4  # so does any step that is shorter, and each is reported by itself


def headlines(results: Results) -> Iterator[Row]:
    """Each figure names the workloads behind it, since a run may have only some of them."""
    default_target = 1.02 if results["setting"]["device"] == "cuda" else 1.015
    mean = statistics.geometric_mean
    plain = select(results, "steps", variant="plain")
    short = {(row["workload"], row["mode"]) for row in plain if row.get("ms", math.inf) < _SHORT_MS}
    for mode in dict.fromkeys(row["mode"] for row in results["rows"]):
        for row in select(results, "steps", mode=mode, variant="standard"):
            if (row["workload"], mode) in short and "ratio" in row:
                name = ", ".join(
                    filter(None, (f"default level, a step under {_SHORT_MS} ms", mode))
                )
                yield _headline(name, row["ratio"][0], None, [row])
        for name, section, variant, measure, combine, target in (
            ("plain against plain, geometric mean", "steps", "again", "ratio", mean, None),
            ("default level, geometric mean", "steps", "standard", "ratio", mean, default_target),
            ("default level, worst", "steps", "standard", "ratio", max, 1.04),
            ("ends level, geometric mean", "steps", "ends", "ratio", mean, None),
            ("ops level, geometric mean", "steps", "ops", "ratio", mean, 1.10),
            ("protected optimizer", "optimizer", "protected", "ratio", max, 0.80),
            ("protected optimizer, reuse_norm", "optimizer", "reuse_norm", "ratio", max, 0.62),
            ("whole protected step", "protect", "protected", "ratio", max, 1.00),
            ("whole protected step, AdamW()", "default", "protected", "ratio", max, 1.00),
            ("whole protected step, by blocks", "blocks", "protected", "ratio", max, 1.01),
            ("guard alone, by blocks", "blocks", "guard", "ratio", max, 1.02),
            ("whole protected step, captured", "captured", "protected", "ratio", max, 1.01),
            ("host µs per graph call", "host", "standard", "per_call_us", max, 20),
            ("a step that is all host work, worst", "late", "standard", "ratio", max, 1.20),
            ("peak memory, worst", "steps", "standard", "peak", max, 1.02),
            ("peak memory, verdicts held back", "steps", "standard", "peak_late", max, 1.02),
            ("peak memory, by blocks", "memory", "standard", "peak", max, 1.02),
            ("peak memory, by blocks, held back", "memory", "standard", "peak_late", max, 1.02),
            ("fault to exact report, in steps", "fault", None, "steps", max, 10),
        ):
            rows = [
                row
                for row in select(results, section, mode=mode)
                if variant in (None, row["variant"])
                and measure in row
                and (row["workload"], mode) not in short
                and row["workload"] != HOST_BOUND
                and row.get("exact", True)
            ]
            if rows:
                values = [row[measure] for row in rows]
                value = combine(v[0] if isinstance(v, list) else v for v in values)
                yield _headline(f"{name}, {mode}" if mode else name, value, target, rows)
    for cache, target in (("cold", 1.25), ("warm", 1.20)):
        plain = {row["workload"]: row for row in select(results, "compile", variant="plain")}
        key = f"{cache}_s"
        rows = select(results, "compile", variant="standard")
        rows = [row for row in rows if key in row and key in plain.get(row["workload"], ())]
        if rows:
            value = max(row[key] / plain[row["workload"]][key] for row in rows)
            yield _headline(f"compile time, {cache}", value, target, rows)


def _headline(name: str, value: float, target: float | None, rows: list[Row]) -> Row:
    workloads = ", ".join(dict.fromkeys(row["workload"] for row in rows))
    row = {"figure": name, "value": value, "over": workloads}
    return row if target is None else {**row, "target": target, "met": value <= target}
