"""The results file. It is rewritten after each result, so a killed run keeps what it had."""

import json
import os
import platform
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.schedule import cores

VERSION = 1
_KEY = ("section", "workload", "mode", "variant")

Results = dict[str, Any]
Row = dict[str, Any]


def begin(device: str, size: str, inner: str) -> Results:
    setting = {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "device": device,
        "hardware": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "cores": cores(),
        "threads": torch.get_num_threads(),
        "precision": "bfloat16 autocast" if device == "cuda" else "float32",
        "size": size,
        "inner": inner,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    return {"version": VERSION, "setting": setting, "rows": []}


def add(results: Results, row: Row) -> None:
    """The measures of one variant arrive in parts. Of its failures, the first is the cause."""
    for known in results["rows"]:
        if all(known[field] == row[field] for field in _KEY):
            if not ("failed" in known and "failed" in row):
                known.update(row)
            return
    results["rows"].append(row)


def save(results: Results, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    os.replace(draft, path)


def load(path: Path) -> Results:
    results = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(results, dict) or results.get("version") != VERSION:
        raise ValueError(f"{path} does not hold benchmark results of version {VERSION}")
    return results


def select(results: Results, section: str, **wanted: Any) -> list[Row]:
    """The rows of a section that have the wanted values and did not fail."""
    return [
        row
        for row in results["rows"]
        if row["section"] == section
        and "failed" not in row
        and all(row.get(field) == value for field, value in wanted.items())
    ]


def describe(results: Results) -> str:
    setting = results["setting"]
    threads = f", {setting['threads']} threads" if setting["device"] == "cpu" else ""
    return f"{setting['hardware']}{threads}, {setting['precision']}, torch {setting['torch']}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
