"""A process group's life: joining, starting calls, the other devices' backends, and leaving.

PyTorch lets Python subclass `ProcessGroup` but not `Backend`. So this group is the backend for the
CPU itself, and passes other devices' calls to an ordinary group that has their backends.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from prun._native import GroupCall, GroupEngine
from prun.torch._rendezvous import Rendezvous
from prun.torch._tensors import Span, Staging
from prun.torch._work import DONE, Finish, Notifier, Work

CPU = torch.device("cpu")
NO_TIME = timedelta(0)
# The seconds that calls which nobody has waited for get when the group ends.
GRACE = 5.0

# A collective that was started, unless it has blocked, and what is left to do after it.
Part = tuple[GroupCall | None, Finish | None]


class Options(Protocol):
    """What the options of all collectives have."""

    timeout: timedelta
    asyncOp: bool


class ReducingOptions(Options, Protocol):
    reduceOp: dist.ReduceOp


def _close(engine: GroupEngine, notifier: Notifier, grace: float | None = None) -> None:
    if grace is None:
        # After an uncaught exception, the peers are better off if they learn of it at once.
        grace = 0 if hasattr(sys, "last_value") else GRACE
    engine.close(grace)
    notifier.close(GRACE)


class BaseGroup(dist.ProcessGroup):
    # PyTorch asks these of what `_get_backend` gives.
    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        others: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(rank, size)
        self._store, self._rank, self._size, self._others = store, rank, size, others
        self._timeout = timeout.total_seconds()
        self._name = ""
        self._collectives = 0
        self._last: GroupCall | None = None
        settings = [("PRUN_COLL_TIMEOUT", f"{self._timeout:f}s"), ("PRUN_COLL_GPU", "no")]
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            settings.append(("PRUN_COLL_CHECK", "yes"))
        allgather = Rendezvous(store, rank, size, timeout).allgather
        self._engine = GroupEngine(rank, size, allgather, settings, dist.DistBackendError)
        self._notifier = Notifier()
        # This also runs when the interpreter exits.
        weakref.finalize(self, _close, self._engine, self._notifier)
        # C++ keeps one backend of each type, so the CPU must not claim another device's type.
        self._register_backend(CPU, dist.ProcessGroup.BackendType.UNDEFINED, None)
        if others is not None:
            self.bound_device_id = others.bound_device_id
            for device in others._device_types:
                backend = others._get_backend(device)
                types = dist.Backend.backend_type_map
                kind = types.get(backend.name(), dist.ProcessGroup.BackendType.CUSTOM)
                self._register_backend(device, kind, backend)
                self._set_default_backend(kind)

    def _start(
        self,
        kind: str,
        opts: Options,
        staging: Staging,
        input: Span | None,
        output: Span,
        *,
        root: int = 0,
        dtype: str = "uint8",
        op: str = "SUM",
        sent: Sequence[Span] = (),
        received: Sequence[Span] = (),
    ) -> Part:
        """Starts a collective, and waits for it unless it is asynchronous. Spans count elements."""
        blocks = not opts.asyncOp
        timeout = opts.timeout.total_seconds() if opts.timeout > NO_TIME else self._timeout
        owners = staging if blocks else staging.owners()
        self._collectives += 1
        call = self._engine.collective(
            kind, dtype, op, root, input, output, owners, timeout, blocks, sent, received
        )
        self._last = call or self._last
        return call, staging.finish()

    def _work(
        self, call: GroupCall | None, outputs: list[Tensor], finish: Finish | None
    ) -> dist.Work:
        """What a collective returns. `call` is its last part, or None if that has blocked."""
        if call is None:
            if finish:
                finish()
            return DONE
        work = Work(call, outputs, finish, self._notifier)
        if finish and not work.is_completed():
            self._notifier.add(work)
        if c10d._allow_inflight_collective_as_graph_input():
            work.register()
        return work

    def _check_rank(self, rank: int, role: str) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"the {role} is rank {rank}, but the group has {self._size} ranks")
        return rank

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        if self._others is not None:
            self._others.set_timeout(timeout)

    def shutdown(self) -> None:
        """Lets the collectives that were started end, and leaves the group."""
        if self._last is not None:
            Work(self._last, [], None, self._notifier).settle()
        _close(self._engine, self._notifier, GRACE)
        if self._others is not None:
            self._others.shutdown()

    def abort(self) -> None:
        """Fails all calls in flight, and leaves the group."""
        _close(self._engine, self._notifier, 0)
        if self._others is not None:
            self._others.abort()

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: c10d.Backend.Options | None = None,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> Self | None:
        """PyTorch splits only groups that are bound to a GPU, as for a `DeviceMesh`."""
        if self._others is None:
            raise dist.DistBackendError("a group of CPU tensors cannot be split; use new_group")
        others = self._others.split_group(ranks, timeout, opts, group_name, group_desc)
        if others is None:
            return None
        others.bound_device_id = self.bound_device_id
        timeout = timeout or timedelta(seconds=self._timeout)
        part = type(self)(others.get_group_store(), others.rank(), others.size(), timeout, others)
        part._set_group_name(others.group_name)
        part._set_group_desc(others.group_desc)
        return part

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Self | c10d.Backend:
        return self if device.type == "cpu" else super()._get_backend(device)

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on every rank."""

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    # C++ calls the methods below by these names.

    def getBackendName(self) -> str:
        return "nccl" if self._others is not None and self._others.name() == "nccl" else "prun"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        if self._others is not None:
            self._others._set_group_name(name)
