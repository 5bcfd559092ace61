"""Making a group when PyTorch asks for one.

PyTorch makes a group's backends device by device, and stops when it gets a whole `ProcessGroup`.
For "cpu:prun,cuda:nccl" the other backends must therefore be made here. PyTorch does not pass the
list of them, so that is read from the variables of its function `_new_process_group_helper`.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions
from torch.distributed import distributed_c10d

from prun.torch import _patches
from prun.torch._group import Group


def create(options: _DistributedBackendOptions, caller: Mapping[str, Any]) -> Group:
    _patches.apply()
    others = _other_devices(options, caller)
    return Group(options.store, options.group_rank, options.group_size, options.timeout, others)


def _other_devices(
    options: _DistributedBackendOptions, caller: Mapping[str, Any]
) -> dist.ProcessGroup | None:
    """An ordinary group with the backends of all devices but the CPU, if there are any."""
    if "backend_config" not in caller:
        return None
    backends = dict(caller["backend_config"].get_device_backend_map())
    if backends.pop("cpu", None) != "prun" or "prun" in backends.values():
        raise ValueError('the prun backend is for CPU tensors only, as in "cpu:prun,cuda:nccl"')
    if not backends:
        return None
    # It already has the backends that stand before ours in the list.
    others = caller["pg"]
    for device in others._device_types:
        del backends[device.type]
    if backends:
        made, _ = distributed_c10d._new_process_group_helper(
            options.group_size,
            options.group_rank,
            options.global_ranks_in_group,
            ",".join(f"{device}:{backend}" for device, backend in backends.items()),
            caller["store"],
            options.group_id,
            backend_options=caller["backend_options"],
            timeout=options.timeout,
        )
        _unregister(made, options.group_id)
        for device, backend in backends.items():
            kind, device = dist.Backend.backend_type_map[backend], torch.device(device)
            others._register_backend(device, kind, made._get_backend(device))
    if others.name() != "nccl":
        backend = caller["backend_config"].get_device_backend_map()[others._device_types[0].type]
        others._set_default_backend(dist.Backend.backend_type_map[backend])
    return others


def _unregister(group: dist.ProcessGroup, name: str) -> None:
    """Frees the group's name for ours, and keeps its backends running."""
    world = distributed_c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_backend_config):
        del table[group]
    for tag in ("", world.pg_to_tag.pop(group)):
        world.tags_to_pg[tag].remove(group)
    distributed_c10d._unregister_process_group(name)
