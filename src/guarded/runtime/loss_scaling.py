"""Tell a float16 overflow that a loss scaler will cure from one that it will not."""

from guarded.records.record import Batch

# A scaler halves its scale on each bad step. This many take the usual 65536 far below 1.
PATIENCE = 30

# Where gradients are zeroed in place, steps cannot be told from the micro-batches within one.
_PATIENCE_IN_BACKWARD_PASSES = 32 * PATIENCE


def is_assumed(batch: Batch) -> bool:
    if not batch.backward:
        return False
    setting = batch.runs[0].program.options.loss_scaling
    return any(run.program.uses_float16 for run in batch.runs) if setting is None else setting


def may_be_cured(batch: Batch) -> bool:
    """Count one more bad backward, and say whether the scaler still has a chance."""
    steps, passes = max(run.program.overflows for run in batch.runs)
    steps, passes = steps + (not batch.accumulates), passes + 1
    hopeful = steps <= PATIENCE and passes <= _PATIENCE_IN_BACKWARD_PASSES
    for run in batch.runs:
        run.program.overflows = (steps, passes) if hopeful else (0, 0)
    return hopeful
