"""The single passes, for pipelines of your own.

Each changes a `torch.fx.GraphModule` in place, returns a `PassResult` and is safe to apply twice.
"""

from guarded.passes.grad_norm import add_grad_norm
from guarded.passes.probes import add_probes
from guarded.passes.uninitialised import fill_uninitialised

__all__ = ["add_grad_norm", "add_probes", "fill_uninitialised"]
