"""Several optimizers as one, with the groups of all and one `state_dict` in torch's format."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.optim import Optimizer

_OWN_KEYS = "optimizers"  # what each has in its state_dict beside state and groups, if any has


class _State(ChainMap[Any, Any]):
    """The states of all. A new entry goes to the optimizer that holds that parameter."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(*(optimizer.state for optimizer in reversed(optimizers)))
        self._optimizers = optimizers

    def _of(self, key: Any) -> Any:
        for optimizer in self._optimizers:
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if key in optimizer.state or any(parameter is key for parameter in held):
                return optimizer.state
        raise KeyError(key)

    def __getitem__(self, key: Any) -> Any:
        return self._of(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._of(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._of(key)[key]


class Several(Optimizer):
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        held = [id(p) for group in self.param_groups for p in group["params"]]
        if len(set(held)) < len(held):
            raise ValueError("a parameter is in two of these optimizers; give each to one")
        first = self.optimizers[0].defaults
        shared = [key for key in first if all(key in o.defaults for o in self.optimizers)]
        self.defaults = {key: first[key] for key in shared}
        self.__setstate__({})  # which makes the tables of hooks

    def __reduce__(self) -> tuple[Any, ...]:
        return Several, (self.optimizers,)

    def __repr__(self) -> str:
        return repr(self.optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> _State:  # type: ignore[override]
        return _State(self.optimizers)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self.optimizers[0].step(closure)
        for optimizer in self.optimizers[1:]:
            optimizer.step()
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        whole: dict[str, Any] = {"state": {}, "param_groups": []}
        own, start = [], 0
        for optimizer in self.optimizers:
            part = dict(optimizer.state_dict())
            state, groups = part.pop("state"), part.pop("param_groups")
            numbers = {k: start + i for i, k in enumerate(k for g in groups for k in g["params"])}
            whole["state"].update({numbers[k]: v for k, v in state.items() if k in numbers})
            whole["param_groups"] += [
                {**g, "params": [numbers[k] for k in g["params"]]} for g in groups
            ]
            rest = {key: value for key, value in state.items() if key not in numbers}
            own.append({**part, "state": rest} if rest else part)
            start += len(numbers)
        return {**whole, _OWN_KEYS: own} if any(own) else whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = list(state_dict["param_groups"])
        saved, sizes = ([len(g["params"]) for g in some] for some in (groups, self.param_groups))
        if saved != sizes:
            raise ValueError(
                f"the state has groups of {saved} parameters, but these optimizers have {sizes}"
            )
        own = state_dict.get(_OWN_KEYS) or [{}] * len(self.optimizers)
        for optimizer, rest in zip(self.optimizers, own, strict=True):
            mine = [groups.pop(0) for _ in optimizer.param_groups]
            keys = {key for group in mine for key in group["params"]}
            state = {key: value for key, value in state_dict["state"].items() if key in keys}
            optimizer.load_state_dict(
                {**rest, "state": {**rest.get("state", {}), **state}, "param_groups": mine}
            )

    def _ask_one(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("these are several optimizers; call this on one of `.optimizers`")

    add_param_group = register_state_dict_pre_hook = register_state_dict_post_hook = _ask_one
    register_load_state_dict_pre_hook = register_load_state_dict_post_hook = _ask_one
