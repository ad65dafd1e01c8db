"""Take the verdict off the outputs of a graph."""

from collections.abc import Sequence
from typing import Any

import torch

from guarded.recording.runs import Run
from guarded.recording.verdict import Verdict


def take_verdict(run: Run, outputs: Sequence[Any]) -> Sequence[Any]:
    if not run.program.probes:
        return outputs
    *rest, vector = outputs
    if vector.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a guarded graph cannot be captured with torch.cuda.graph, since no replay of it would "
            "be checked; use torch.compile(..., mode='reduce-overhead')"
        )
    run.verdict = Verdict(vector.clone() if run.program.recycles_outputs else vector)
    return rest
