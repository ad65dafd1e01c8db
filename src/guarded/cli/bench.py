"""`guarded bench`: `guarded.benchmark` on a model that a function of the user's builds."""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from guarded.backends import backend
from guarded.fault import NonFiniteError
from guarded.measuring.benchmark import measure
from guarded.measuring.trial import Loss, Trial
from guarded.options import LEVELS
from guarded.patching import replaced

_EXAMPLES = """examples:
  guarded bench                                   # a small transformer, as a first look
  guarded bench model.py:build --optimizer AdamW  # whole steps of your own model

The function takes no arguments, and returns (model, inputs) or (model, inputs, loss_function).
The inputs are a tensor, a tuple of arguments or a dict of keyword arguments."""
_OPTIMIZERS = sorted(set(torch.optim.__all__) - {"LBFGS", "Optimizer", "lr_scheduler", "swa_utils"})


def add_command(command: Callable[..., argparse.ArgumentParser]) -> None:
    parser = command("bench", "measure what the guard costs on a model", epilog=_EXAMPLES)
    add = parser.add_argument
    add("model", nargs="?", metavar="FILE.py:FUNCTION", help="or MODULE:FUNCTION")
    add("--optimizer", metavar="NAME", choices=_OPTIMIZERS, help="time whole steps, as with AdamW")
    add("--seconds", type=float, default=10.0, help="how long to time for (default: 10)")
    add("--level", choices=LEVELS, default="standard", help="how many probes (default: standard)")
    add("--inner", metavar="NAME", default="inductor", help="the compiler (default: inductor)")
    add("--mode", help="that of torch.compile, such as reduce-overhead")
    add("--json", action="store_true", help="print the figures as JSON")
    add("-q", "--quiet", action="store_true", help="show no progress")
    parser.set_defaults(main=_bench)


def _bench(given: argparse.Namespace) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which counts memory, chatters
    chosen = backend(level=given.level, inner=given.inner)
    optimizer = given.optimizer and getattr(torch.optim, given.optimizer)
    with contextlib.redirect_stdout(sys.stderr):  # what a model prints is no part of the result
        model, inputs, loss = built_by(given.model) if given.model else _sample()
        args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
        trial = Trial(
            model, tuple(args) if isinstance(args, tuple | list) else (args,), kwargs, loss
        )
        try:
            found = measure(trial, optimizer, chosen, given.mode, given.seconds, given.quiet)
        except NonFiniteError as error:
            print(f"guarded: only healthy steps can be timed, and this one is not: {error}")
            return 1
    figures = dataclasses.asdict(found)
    figures["coverage"] = {"probed": found.coverage.probed, "eager": found.coverage.eager}
    print(json.dumps({"version": 1, **figures}) if given.json else found)
    return 0


def builder_of(name: str) -> Callable[[], Any]:
    """The user's function behind `file.py:function` or `module:function`."""
    source, _, function = name.rpartition(":")
    if not source:
        raise ValueError(f"write file.py:function or module:function, not {name!r}")
    sys.path.append(os.getcwd())
    if not source.endswith(".py") and importlib.util.find_spec(source.partition(".")[0]) is None:
        raise ValueError(f"no module named {source!r}")
    load = _import_file if source.endswith(".py") else importlib.import_module
    with replaced(sys, "argv", [source]):  # it may parse its arguments as it is imported
        module = load(source)
    if not callable(build := getattr(module, function, None)):
        raise ValueError(f"{source} has no function {function!r}")
    return build  # type: ignore[no-any-return]


def built_by(name: str) -> tuple[nn.Module, Any, Loss | None]:
    """The model, its inputs, and the loss function if there is one."""
    build = builder_of(name)
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise ValueError(f"{name} must take no arguments: {error}") from None
    parts = build()
    if not (isinstance(parts, tuple) and len(parts) in (2, 3) and isinstance(parts[0], nn.Module)):
        raise ValueError(f"{name} must return (model, inputs) or (model, inputs, loss_function)")
    return parts[0], parts[1], parts[2] if len(parts) == 3 else None


def _import_file(file: str) -> Any:
    """As a real module, since Dynamo imports by name the modules that it traces."""
    path = Path(file).resolve(strict=True)
    sys.path.insert(0, str(path.parent))  # for what it imports from beside itself
    spec: Any = importlib.util.spec_from_file_location("_benchmarked_model", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _sample() -> tuple[nn.Module, Any, None]:
    device, width, length = ("cuda", 1024, 1024) if torch.cuda.is_available() else ("cpu", 256, 128)
    model = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True)
    return model.to(device), torch.randn(16, length, width, device=device), None
