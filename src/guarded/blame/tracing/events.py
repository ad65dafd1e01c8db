"""What is remembered of an operator that gave a non-finite result."""

import dataclasses
from typing import Literal, NamedTuple

from guarded.blame.finding import Culprit, Rows
from guarded.records.program import Place


class Scene(NamedTuple):
    """Where an operator ran."""

    place: Place | None = None
    module: str | None = None
    module_type: str | None = None
    node: str | None = None  # in a graph that was traced without source lines


class Label(NamedTuple):
    """What the user calls a tensor that no operator of the step has made."""

    phase: Literal["input", "parameter"]
    name: str
    learned: bool = False


@dataclasses.dataclass
class Event:
    scene: Scene
    phase: Literal["forward", "backward", "outside"]
    op: str
    epoch: int  # how many steps the tracer had seen end
    rows: Rows = ()
    why: str | None = None
    in_forward: bool = True  # False for code around the model, as an optimizer or a data loader
    literal: bool = False  # it wrote a non-finite number that it was given
    culprit: Culprit | None = None
