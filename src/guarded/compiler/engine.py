"""Where the autograd engine is, and what lies upstream of a node."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch

REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"  # it reaches leaves that no edge leads to
_SCALINGS = tuple(f"{op}Backward" for op in ("Mul", "Div", "Mean", "Sum", "View", "ToCopy"))

queue_callback = torch.autograd.Variable._execution_engine.queue_callback

backward_id = torch._C._current_graph_task_id  # -1 outside a backward
current_node = torch._C._current_autograd_node
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
without_autocast = torch._C._DisableAutocast
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def in_backward() -> bool:
    return backward_id() != -1


def in_function_forward() -> bool:
    """Whether gradients are off only because an autograd.Function is running its forward, as
    in the first pass of reentrant checkpointing."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def name_of(node: Any) -> str:
    """The node of an autograd.Function cannot tell it once its graph has been freed."""
    return type(node).__name__ if hasattr(node, "apply") else str(node.name())


def reaches(leaf: torch.Tensor) -> bool:
    """Whether the backward that is under way accumulates a gradient into a leaf."""
    if leaf.grad is None or not leaf.requires_grad or not in_backward():
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    except RuntimeError:  # torch.autograd.grad, which accumulates nothing
        return False


def upstream(starts: Iterable[Any], stop: str = "", known: Container[Any] = ()) -> list[Any]:
    """The autograd nodes that `starts` send gradients to, themselves first.

    The search ends at a node that has the attribute `stop`, or is `known`.
    """
    queue = list(dict.fromkeys(starts))
    seen = {None, *queue}
    for current in queue:
        if current not in known and getattr(current, stop, None) is None:
            try:
                edges = current.next_functions
            except RuntimeError:  # in torch 2.11, the node of a custom Function dies with its graph
                continue
            for following, _ in edges:
                if following not in seen:
                    seen.add(following)
                    queue.append(following)
    return queue


def edge_of(value: torch.Tensor) -> tuple[int, int]:
    """Tells a tensor's place in the autograd graph, and holds nothing alive."""
    return value.grad_fn._sequence_nr(), value.output_nr  # type: ignore[union-attr]


def edges_behind_scaling(roots: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """That of a backward's one root, and of each value of which the root is a multiple."""
    if len(roots) != 1 or getattr(roots[0], "grad_fn", None) is None:
        return
    node, position = roots[0].grad_fn, roots[0].output_nr
    while True:
        yield node._sequence_nr(), position
        if not type(node).__name__.startswith(_SCALINGS):
            return
        (node, position), *others = [edge for edge in node.next_functions if edge[0] is not None]
        if others:
            return


def saved_by(node: Any, name: str) -> Any:
    """What an operator's node has saved, or None if it is freed or would have to be fetched."""
    try:
        raw = getattr(node, f"_raw_saved_{name}", None)
        return None if getattr(raw, "unpack_hook", None) else getattr(node, f"_saved_{name}", None)
    except RuntimeError:
        return None
