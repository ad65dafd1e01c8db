"""`guarded run`: a script as Python would run it, but guarded, and protected if asked."""

import argparse
import dataclasses
import importlib.util
import os
import re
import runpy
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from guarded.cli.models import RANKS
from guarded.cli.takeover import Flags, Takeover
from guarded.files.runlog import lines, writing
from guarded.optim.rewinding.options import Rewind
from guarded.optim.settings import Settings
from guarded.optim.spikes import Spikes
from guarded.options import LEVELS, Options
from guarded.ranks import current_rank
from guarded.runtime import crashes, steps

_EXAMPLES = """examples:
  guarded run train.py --lr 3e-4
  guarded run --protect --max-norm 1 --spikes --run-log run.jsonl train.py
  guarded run --rewind --rewind-path good.pt train.py
  torchrun --nproc-per-node 8 -m guarded run --protect train.py
  accelerate launch -m guarded run --protect train.py

Options go before the script; what follows it is the script's. So is the exit status."""
_PROTECTING = ("protect", "max_norm", "spikes", "run_log", "max_skips", "ranks")
_REWINDING = ("every", "attempts", "path")  # each after --rewind-


def add_command(command: Callable[..., argparse.ArgumentParser]) -> None:
    parser = command(
        "run",
        "run an unedited script, name the line behind a NaN, and skip bad steps",
        usage="guarded run [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add("--on-fault", choices=("raise", "warn"), help="default: raise, or warn with --protect")

    add = parser.add_argument_group("skipping bad steps (each implies --protect)").add_argument
    add("--protect", action="store_true", default=None, help="protect the script's optimizers")
    add("--max-norm", metavar="NORM", type=float, help="clip the gradients to this norm")
    add("--spikes", action="store_true", default=None, help="also skip finite gradient spikes")
    add("--run-log", metavar="FILE", type=_path, help="log each step, for `guarded report`")
    add("--max-skips", metavar="N", type=int, help="stop after more in a row (default: 10)")
    add("--ranks", choices=RANKS, help="what the ranks hold, if neither DDP nor FSDP2 tells")

    add = parser.add_argument_group("rewinding (each implies --rewind and --protect)").add_argument
    add("--rewind", action="store_true", help="go back to earlier weights when they have gone bad")
    add("--rewind-every", metavar="N", type=int, help="steps between snapshots (default: 100)")
    add("--rewind-attempts", metavar="N", type=int, help="rewinds for one incident (default: 4)")
    add("--rewind-path", metavar="FILE", type=_path, help="save a run that is given up here")

    add = parser.add_argument_group("the guard in torch.compile").add_argument
    add("--level", choices=LEVELS, help="how many probes (default: standard)")
    add("--inner", metavar="BACKEND", help="any torch.compile backend (default: inductor)")
    add("--fault-dir", metavar="DIR", type=_path, help="save faults here, for `guarded replay`")
    add("--max-fault-files", metavar="N", type=int, help="the most files in DIR from each rank")
    add("--max-fault-bytes", metavar="SIZE", type=_size, help="the largest file, such as 20G")
    add("--replay-bytes", metavar="SIZE", type=_size, help="the most memory kept for replay")
    add("--ignore", metavar="PATTERN", action="append", help="modules to ignore; may be repeated")
    add(
        "--loss-scaling",
        action=argparse.BooleanOptionalAction,
        help="whether a scaler handles overflowing gradients (default: if a GradScaler is seen)",
    )
    add(
        "--rerun",
        action=argparse.BooleanOptionalAction,
        help="whether a call is run again to find a fault in eager code "
        "(default: only for a fault that is raised)",
    )
    add("--uninitialised", choices=("nan", "zero"), help="fill what torch.empty returns")
    add("--dump-dir", metavar="DIR", type=_path, help="write each probed graph here")
    add("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(main=_main, parser=parser)


def _path(text: str) -> str:
    """Absolute, since the script may change its working directory."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return os.path.abspath(os.path.expanduser(text))


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])i?)?b?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 0, 500M or 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _main(arguments: argparse.Namespace) -> int:
    """The script's own exit status, or 1 for an exception or a fault."""
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not script:
        arguments.parser.error("name the script to run")
    target = script[0]
    if re.fullmatch(r"python[\d.]*|torchrun|accelerate", target) and not os.path.isfile(target):
        arguments.parser.error(
            f"leave out {target!r}: write `guarded run train.py`, or put `-m guarded run train.py` "
            "after `torchrun ...` or `accelerate launch ...`"
        )
    rewind = _rewind(arguments)
    protects = bool(rewind) or any(getattr(arguments, name) is not None for name in _PROTECTING)
    options = _options(arguments, protects)
    if arguments.module:
        sys.path[0] = os.getcwd()
        if importlib.util.find_spec(target.partition(".")[0]) is None:
            raise ValueError(f"no module named {target!r}")
    else:
        os.stat(target)
        target = os.path.abspath(target)
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    protection = _protection(arguments, rewind) if protects else None
    words = [word for word in arguments.words[: -len(script)] if word not in ("-m", "--")]
    sys.argv = [target, *script[1:]]
    takeover = Takeover(Flags(options, protection, arguments.ranks, target, words))
    try:
        _run_to_its_end(target, arguments.module)
        takeover.after_success()
    except BaseException as error:
        writing.end_all("error", error)
        if not isinstance(error, Exception):
            raise
        _show(error)
        return 1
    finally:
        takeover.sum_up()
    return 0


def _options(arguments: argparse.Namespace, protects: bool) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    given = {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
    # A NaN in an evaluation spoils no weight, so it need not end a protected run.
    return Options(on_fault="warn" if protects else "raise").updated(given)


def _rewind(arguments: argparse.Namespace) -> Rewind | None:
    values = {name: getattr(arguments, f"rewind_{name}") for name in _REWINDING}
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return Rewind(**given) if given or arguments.rewind else None
    except ValueError as error:
        raise ValueError(f"--rewind: {error}") from error


def _protection(arguments: argparse.Namespace, rewind: Rewind | None) -> Settings:
    settings = Settings(
        max_norm=arguments.max_norm,
        on_fault="raise" if arguments.on_fault == "raise" else "skip",
        max_skips=10 if arguments.max_skips is None else arguments.max_skips,
        run_log=arguments.run_log,
        spikes=Spikes() if arguments.spikes else None,
        rewind=rewind,
    )
    if settings.run_log is not None:  # now, and not after the script's long start
        writing._prepare(lines.path_of_rank(settings.run_log, current_rank()))
    return settings


def _run_to_its_end(target: str, as_module: bool) -> None:
    try:
        if as_module:
            _run_as_main(*_module_to_run(target))
        elif target.endswith(".py"):
            _run_as_main(compile(Path(target).read_bytes(), target, "exec"), None)
        else:  # a folder, a zip file or bytecode
            runpy.run_path(target, run_name="__main__")
    except SystemExit as exit:
        if exit.code not in (0, None):
            raise


def _module_to_run(name: str) -> tuple[types.CodeType, ModuleSpec]:
    spec: Any = importlib.util.find_spec(name)
    if spec is None:
        raise ImportError(f"No module named {name}")
    if spec.submodule_search_locations is not None:
        return _module_to_run(f"{name}.__main__")
    return spec.loader.get_code(name), spec


def _run_as_main(code: types.CodeType, spec: ModuleSpec | None) -> None:
    """Unlike runpy, leave it as `__main__`: a handler at exit may pickle the script's classes."""
    main = importlib.util.module_from_spec(spec) if spec else types.ModuleType("__main__")
    main.__name__, main.__file__ = "__main__", code.co_filename
    sys.modules["__main__"], sys.argv[0] = main, code.co_filename
    exec(code, vars(main))


def _show(error: Exception) -> None:
    """As Python would, without the frames that started the script."""
    crashes.explain_step(error, steps.current())
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
