"""What `guarded run` tells the user on standard error while their script runs."""

import sys

said: set[str] = set()


def remark(text: str) -> None:
    if text not in said:
        said.add(text)
        print(f"guarded: {text}", file=sys.stderr, flush=True)
