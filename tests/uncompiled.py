"""Run the traced step of an optimizer as it is, without Inductor."""

import contextlib
import functools
from unittest import mock

from guarded.compiler import updating
from guarded.optim.traced import kernels


@contextlib.contextmanager
def uncompiled_updates():
    """Gives a stand-in for the compiler, which counts its calls. Nothing is cached across it."""
    with (
        mock.patch.object(kernels, "kernel_for", functools.cache(kernels.kernel_for.__wrapped__)),
        mock.patch.multiple(kernels, _WIDTH=2, _WIDTH_ON_A_CPU=2),  # each filler would cost time
        mock.patch.object(updating, "compiled", side_effect=lambda step, *_: step) as compiler,
    ):
        yield compiler
