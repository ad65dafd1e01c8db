"""Results as Markdown tables, which also read well in a terminal."""

from collections.abc import Sequence
from typing import Any

from benchmarks.results import Results, Row, describe
from benchmarks.summary import headlines

_TITLES = {
    "steps": "Forward and backward, over plain",
    "optimizer": "The optimizer alone, over clip_grad_norm_ + fused AdamW",
    "protect": "A whole training step, over plain + clip_grad_norm_ + fused AdamW",
    "default": "The same with AdamW as built by default",
    "blocks": "The same with fused AdamW and blocks compiled one by one",
    "captured": "The same with fused AdamW and the whole step in one CUDA graph",
    "routes": "Each optimizer alone, over clip_grad_norm_ + its bare step",
    "host": "Added host time",
    "late": "Steps that are all host work, with late verdicts, over plain",
    "launches": "Forward and backward in the source for an H100: counted, not run",
    "memory": "Peak memory with blocks compiled one by one",
    "fault": "From the start of a faulty step to its report",
    "scaling": "Added time at ten times the size",
    "compile": "Compile time",
}

# Field, heading and format. A table has the columns that its rows have.
_COLUMNS = (
    ("workload", "workload", ""),
    ("mode", "mode", ""),
    ("variant", "variant", ""),
    ("parameters", "parameters", ","),
    ("ms", "ms", ".3f"),
    ("ratio", "ratio [95%]", ".3f"),
    ("mean_ratio", "in total", ".3f"),
    ("pairs", "pairs", ""),
    ("per_call_us", "µs per graph call", ".1f"),
    ("per_unit_us", "µs", ".1f"),
    ("unit", "per", ""),
    ("count", "of", "g"),
    ("peak_mb", "peak MB", ".1f"),
    ("peak", "peak ratio", ".3f"),
    ("peak_late", "held back", ".3f"),
    ("reads", "host reads", ""),
    ("kernels", "kernels", ""),
    ("launches", "plain launches", ""),
    ("added_launches", "added", ""),
    ("added_bytes", "added bytes", ".1%"),
    ("graphs", "CUDA graphs", ""),
    ("steps", "in steps", ".1f"),
    ("first_steps", "the first time", ".1f"),
    ("exact", "exact", ""),
    ("cold_s", "cold s", ".1f"),
    ("warm_s", "warm s", ".1f"),
    ("verified", "verified", ""),
    ("figure", "figure", ""),
    ("value", "value", ".3f"),
    ("target", "at most", "g"),
    ("met", "met", ""),
    ("over", "over", ""),
)


def render(results: Results) -> str:
    parts = [describe(results)]
    for section, title in _TITLES.items():
        rows = [r for r in results["rows"] if r["section"] == section and "failed" not in r]
        if rows:
            parts += [f"### {title}", _table(rows)]
    if figures := list(headlines(results)):
        parts += ["### Summary", _table(figures)]
    if failures := [row for row in results["rows"] if "failed" in row]:
        parts += ["### Failed", "\n".join(map(_failure, failures))]
    return "\n\n".join(parts)


def _failure(row: Row) -> str:
    name = " ".join(filter(None, (row["section"], row["workload"], row["mode"], row["variant"])))
    return f"- {name}: {row['failed']}"


def _cell(value: Any, form: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, list):
        return "{} [{}, {}]".format(*(format(part, form) for part in value))
    return format(value, form)


def _table(rows: Sequence[Row]) -> str:
    columns = [
        [heading, *(_cell(row.get(field), form) for row in rows)]
        for field, heading, form in _COLUMNS
        if any(row.get(field) is not None for row in rows)
    ]
    for column in columns:
        width = max(3, *map(len, column))
        column[:] = [cell.ljust(width) for cell in column]
        column.insert(1, "-" * width)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))
