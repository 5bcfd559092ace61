"""The many ways of calling a process group's methods, brought down to one."""

# Arguments of any shape pass through here.
# ruff: noqa: ANN401

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])

# The options' field for each further argument of the short forms, by its keyword.
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def _depth(value: Any) -> int:
    """How many lists lie around the tensors; -1 if there are none."""
    if not isinstance(value, list | tuple):
        return 0
    inner = _depth(value[0]) if value else -1
    return inner if inner < 0 else inner + 1


def is_on_cpu(arguments: Any) -> bool:
    """Whether the first tensor among nested arguments is, or else the device that options name."""
    pending = list(arguments)[::-1]
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            return bool(value.is_cpu)
        if isinstance(value, dist.distributed_c10d.BarrierOptions):
            return value.device is None or bool(value.device.type == "cpu")
        if isinstance(value, list | tuple):
            pending += value[::-1]
    return True


def collective(options: type, depths: tuple[int, ...], *further: str) -> Callable[[Method], Method]:
    """Lets a method that takes its data and then `options` be called as PyTorch's own are.

    Those also take a tensor for a list of one, and the `further` arguments in place of options, as
    in `group.reduce(tensor, 0, ReduceOp.MAX)`. `depths` says how many lists each of the data's
    arguments has around it. A call for another device goes to that device's backend.
    """

    def decorate(method: Any) -> Any:
        names = list(inspect.signature(method).parameters)[1:-1]

        def completed(given: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
            data, rest = list(given[: len(names)]), given[len(names) :]
            data += [keywords.pop(name) for name in names[len(data) :] if name in keywords]
            for index, (value, depth) in enumerate(zip(data, depths, strict=False)):
                while 0 <= _depth(value) < depth:
                    data[index] = value = [value]
            chosen = (
                rest[0] if rest and isinstance(rest[0], options) else keywords.pop("opts", None)
            )
            if chosen is None:
                chosen = options()
                for name, value in [*zip(further, rest, strict=False), *keywords.items()]:
                    if name not in further:
                        raise TypeError(f"{method.__name__}() has no argument {name!r}")
                    if value is not None:
                        setattr(chosen, _FIELDS[name], value)
            return [*data, chosen]

        @functools.wraps(method)
        def call(group: Any, *given: Any, **keywords: Any) -> Any:
            if group._others is not None and not is_on_cpu([*given, *keywords.values()]):
                return getattr(group._others, method.__name__)(*given, **keywords)
            if keywords or not given or type(given[-1]) is not options:
                return method(group, *completed(given, keywords))
            return method(group, *given)

        return call

    return decorate
