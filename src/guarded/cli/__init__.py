"""The `guarded` command."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import Any

from guarded.cli import bench, replay, report, run

_STATUS = """exit status:
  0    success
  1    run: a fault or an exception ended the script; replay: the fault did not recur
  2    wrong arguments, or a file that cannot be read or written
  130  interrupted"""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser().parse_args(words, argparse.Namespace(words=words))
    try:
        return int(arguments.main(arguments))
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

    for module in (run, replay, report, bench):
        module.add_command(command)
    return parser


def _version() -> str:
    version = importlib.metadata.version
    return f"guarded {version('torch-guarded')} (torch {version('torch')})"
