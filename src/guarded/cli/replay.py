"""`guarded replay`."""

import argparse
import json
import re
import sys
from collections.abc import Callable

from guarded.cli.progress import progress
from guarded.fault import Fault
from guarded.files.faults.loading import NotReproduced, open_fault

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_command(command: Callable[..., argparse.ArgumentParser]) -> None:
    parser = command("replay", "reproduce a saved fault on the CPU and print its report")
    parser.add_argument("file", metavar="FILE", help="a .guarded file from a fault folder")
    parser.add_argument("--json", action="store_true", help="print the fault as JSON")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    parser.set_defaults(main=_replay)


def _replay(given: argparse.Namespace) -> int:
    path, quiet = given.file, given.quiet
    with progress(f"reading {path}", quiet) as report:
        saved = open_fault(path, report)
    try:
        with progress("replaying", quiet):
            fault = saved.replay()
    except NotReproduced as reason:
        fault, problem = saved.fault, f"not replayed, so this is the saved report: {reason}"
    else:
        same = not saved.fault.exact or _blame(fault) == _blame(saved.fault)
        problem = "" if same else f"the replay blames another place than the run did: {saved.fault}"
    if given.json:
        print(json.dumps({"reproduced": not problem, "fault": fault.to_dict()}), flush=True)
    else:
        print(_printable(str(fault)), flush=True)
    if problem or not quiet:
        print(f"guarded: {_printable(problem) or 'reproduced on the CPU'}", file=sys.stderr)
    return 1 if problem else 0


def _blame(fault: Fault) -> object:
    return fault.phase, fault.kind, fault.op, fault.file, fault.line


def _printable(text: str) -> str:
    """Replaces control characters, and those that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return _CONTROL.sub("?", text).encode(encoding, "backslashreplace").decode(encoding)
