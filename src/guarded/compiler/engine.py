"""Where the autograd engine is, and what lies upstream of a node."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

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


def reaches(leaf: torch.Tensor) -> bool:
    """Whether the backward that is under way accumulates a gradient into a leaf."""
    if leaf.grad is None or not leaf.requires_grad or not in_backward():
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    except RuntimeError:  # torch.autograd.grad, which accumulates nothing
        return False


def anchor_of(value: torch.Tensor) -> Any:
    """What keeps the node of a custom Function alive. In torch 2.11 its Python object does not."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested:
        return None
    with torch.enable_grad():
        return value.view_as(value).grad_fn


def _edges(node: Any) -> Any:
    try:
        return node.next_functions
    except RuntimeError:  # such a node without an anchor: its graph is gone
        return ()


def upstream(*nodes: Any, stop: Callable[[Any], bool]) -> Iterator[Any]:
    """The autograd nodes that `nodes` send gradients to, themselves first; none past a `stop`."""
    seen, queue = set(nodes), list(dict.fromkeys(nodes))
    for current in queue:
        yield current
        if not stop(current):
            for following, _ in _edges(current):
                if following is not None and following not in seen:
                    seen.add(following)
                    queue.append(following)
