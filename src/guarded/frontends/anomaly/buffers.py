"""Which buffers of a model a forward has spoilt."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from guarded.blame import marks, names
from guarded.blame.tracing.calls import readable_parts
from guarded.compiler import frames


class BuffersBefore:
    """The buffers of a model as they were before a forward."""

    def __init__(self, root: nn.Module) -> None:
        self.root = frames.uncompiled(root)
        self._before = {name: (value, marks.codes_of(value)) for name, value in self._current()}

    def spoilt(self) -> Iterator[tuple[str, Tensor]]:
        """Those with an element that has become non-finite. An Inf in a new one may be a mask."""
        for name, value in self._current():
            codes = marks.codes_of(value)
            if codes is None:
                continue
            old, before = self._before.get(name, (None, None))
            same = old is not None and old.untyped_storage() is value.untyped_storage()
            if before is None or before.shape != codes.shape:
                before = torch.zeros_like(codes)
            if ((codes > before) & (codes >= (marks.INF if same else marks.NAN))).any():
                yield name, value

    def _current(self) -> Iterator[tuple[str, Tensor]]:
        for name, value in self.root.named_buffers():
            for dense in readable_parts(value)[:1]:
                yield names.plain(name), dense
