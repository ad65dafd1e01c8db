"""The `guarded` command. Each subcommand is imported only when it runs."""

import argparse
import dataclasses
import importlib.metadata
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from guarded.options import LEVELS, Options

_STATUS = """exit status:
  0    success
  1    run: a fault or an exception ended the script; replay: the fault did not recur
  2    wrong arguments, or a file that cannot be read or written
  130  interrupted"""
_RUN_EXAMPLES = """examples:
  guarded run train.py --lr 3e-4
  guarded run --fault-dir faults train.py
  torchrun --nproc-per-node 8 -m guarded run train.py

Options go before the script; what follows it is the script's. So is the exit status."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "replay":
            from guarded.cli.replay import replay

            return replay(arguments.file, arguments.json, arguments.quiet)
        if arguments.command == "report":
            from guarded.cli.report import report

            return report(arguments.log, arguments.output, arguments.quiet)
        return _run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except (OSError, ValueError) as error:
        named = isinstance(error, OSError) and error.filename is not None
        reason = f"{error.filename}: {error.strerror}" if named else error  # type: ignore[union-attr]
        print(f"guarded: error: {reason}", file=sys.stderr)
        return 2


def _run(arguments: argparse.Namespace) -> int:
    from guarded.cli.run import run

    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        arguments.parser.error("name the script to run")
    if re.fullmatch(r"python[\d.]*|torchrun", words[0]) and not os.path.isfile(words[0]):
        arguments.parser.error(
            f"leave out {words[0]!r}: write `guarded run train.py`, "
            "or `torchrun ... -m guarded run train.py`"
        )
    names = [field.name for field in dataclasses.fields(Options)]
    given = {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
    return run(words[0], words[1:], arguments.module, Options().updated(given))


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = argparse.ArgumentParser(
        prog="guarded",
        description="Find where a NaN was born in compiled PyTorch training.",
        epilog=_STATUS,
        **style,
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **more: Any) -> argparse.ArgumentParser:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=sentence, **style, **more)

    _add_run_arguments(
        command(
            "run",
            "run a script with its torch.compile calls guarded",
            usage="guarded run [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]",
            epilog=_RUN_EXAMPLES,
        )
    )
    replaying = command("replay", "reproduce a saved fault on the CPU and print its report")
    replaying.add_argument("file", metavar="FILE", help="a .guarded file from a fault folder")
    replaying.add_argument("--json", action="store_true", help="print the fault as JSON")
    reporting = command("report", "make one HTML page from a run log")
    reporting.add_argument("log", metavar="LOG", help="what protect(run_log=...) wrote")
    reporting.add_argument(
        "-o", "--output", metavar="PAGE", help="the page, or - to print it (default: LOG as .html)"
    )
    for reader in (replaying, reporting):
        reader.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add("--level", choices=LEVELS, help="how many probes (default: standard)")
    add("--on-fault", choices=("raise", "warn"), help="what a fault does (default: raise)")
    add("--inner", choices=("inductor", "aot_eager"), help="the compiler (default: inductor)")
    add("--fault-dir", metavar="DIR", type=_folder, help="save faults here, for `guarded replay`")
    add("--max-fault-files", metavar="N", type=int, help="the most files in DIR from each rank")
    add("--max-fault-bytes", metavar="SIZE", type=_size, help="the largest file, such as 20G")
    add("--replay-bytes", metavar="SIZE", type=_size, help="the most memory kept for replay")
    add("--ignore", metavar="PATTERN", action="append", help="modules to ignore; may be repeated")
    add(
        "--loss-scaling",
        action=argparse.BooleanOptionalAction,
        help="whether a scaler handles overflowing gradients (default: yes in float16)",
    )
    add("--uninitialised", choices=("nan", "zero"), help="fill what torch.empty returns")
    add("--dump-dir", metavar="DIR", type=_folder, help="write each probed graph here")
    add("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(parser=parser)


def _folder(text: str) -> str:
    """Absolute, since the script may change its working directory."""
    return os.path.abspath(os.path.expanduser(text))


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])i?)?b?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 0, 500M or 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _version() -> str:
    version = importlib.metadata.version
    return f"guarded {version('torch-guarded')} (torch {version('torch')})"
