"""The few places where PyTorch turns a Python backend away, mended when the first group is made.

Each leaves the groups of other backends as they were.
"""

import functools
import sys
import warnings
from collections.abc import Sequence
from datetime import timedelta
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from prun.torch._group import Group

DYNAMO = "torch._dynamo"

_monitored_barrier = dist.monitored_barrier
_batch_isend_irecv = dist.batch_isend_irecv


@functools.wraps(_monitored_barrier)
def monitored_barrier(
    group: dist.ProcessGroup | None = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> None:
    # PyTorch's refuses every backend that is not called "gloo".
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, Group):
        limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        chosen.monitored_barrier(limit, wait_all_ranks)
    else:
        _monitored_barrier(group, timeout, wait_all_ranks)


@functools.wraps(_batch_isend_irecv)
def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[dist.Work]:
    # PyTorch's coalesces only in its own class of group, and NCCL may deadlock without that.
    distributed_c10d._check_p2p_op_list(p2p_op_list)
    group, device = p2p_op_list[0].group or dist.group.WORLD, p2p_op_list[0].tensor.device
    if not (isinstance(group, Group) and group._get_backend(device).supports_coalescing):
        return list(_batch_isend_irecv(p2p_op_list))
    with distributed_c10d._coalescing_manager(group, device, async_ops=True) as manager:
        _batch_isend_irecv(p2p_op_list)
    return list(manager.works)


def _all_gather_into_tensor_out(input: Tensor, _size: int, name: str, *, out: Tensor) -> Tensor:
    # PyTorch's makes this call in C++, where a Python group's method of that name is not seen.
    c10d._register_work(out, c10d._resolve_process_group(name)._allgather_base(out, input))
    return out


def _teach_dynamo(dynamo: ModuleType) -> None:
    """Has `torch.compile` know the group for one, and keep out of the backend's own code."""
    try:
        dynamo.trace_rules.add("prun.torch")
        variable = dynamo.variables.distributed.ProcessGroupVariable
        is_theirs = variable.is_process_group
    except AttributeError as error:
        # Every optimiser imports Dynamo, so an error here would stop programs that compile nothing.
        message = f"torch.compile may refuse prun's groups in PyTorch {torch.__version__}: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    else:
        variable.is_process_group = staticmethod(lambda it: type(it) is Group or is_theirs(it))


class _DynamoImport:
    """Teaches Dynamo when it is imported. Importing it here would cost every job seconds."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == DYNAMO else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_teach(module: ModuleType) -> None:
                execute(module)
                _teach_dynamo(module)

            loader.exec_module = execute_and_teach
        return spec


@functools.cache
def apply() -> torch.library.Library:
    """Gives the library, whose kernel lasts only as long as the cache keeps it."""
    for module in (dist, distributed_c10d):
        module.monitored_barrier = monitored_barrier
        module.batch_isend_irecv = batch_isend_irecv
    if DYNAMO in sys.modules:
        _teach_dynamo(sys.modules[DYNAMO])
    else:
        sys.meta_path.insert(0, _DynamoImport())
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor_out", _all_gather_into_tensor_out, "CPU")
    return library
