"""The collectives and messages of a process group, under the names that PyTorch calls."""

import time
from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from prun.torch._arguments import collective, is_on_cpu
from prun.torch._base import NO_TIME, BaseGroup, Options, Part, ReducingOptions
from prun.torch._tensors import (
    REDUCTIONS,
    Span,
    Staging,
    blocks,
    is_plain,
    join,
    reduction,
    span,
    writing,
)
from prun.torch._work import DONE, Message

T = TypeVar("T")

NOTHING = (0, 0)
# Users' tags have 32 bits, so those of the monitored barriers start above them.
BARRIER_TAGS = 1 << 32


def _one(values: Sequence[T], call: str) -> T:
    if len(values) != 1:
        raise ValueError(f"{call} takes a list of one for each process, but got {len(values)}")
    return values[0]


def _elements(tensor: Tensor) -> Span:
    return tensor.data_ptr(), tensor.numel()


def _end_to_end(lengths: Sequence[int]) -> list[Span]:
    return list(zip(accumulate(lengths, initial=0), lengths, strict=False))


def _check_fit(call: str, whole: Sequence[Tensor], part: Tensor, parts: int) -> None:
    """Each of `whole` must have the dtype of `part`, and `parts` times its elements."""
    for tensor in whole:
        if tensor.dtype != part.dtype or tensor.numel() != part.numel() * parts:
            raise ValueError(
                f"{call} needs {part.numel() * parts} elements of {part.dtype} in a tensor that "
                f"has {tensor.numel()} of {tensor.dtype}"
            )


class Group(BaseGroup):
    """Every method checks its arguments before it starts anything."""

    _monitored_barriers = 0

    def _for_each_rank(self, tensors: Sequence[T], call: str) -> Sequence[T]:
        if len(tensors) != self._size:
            raise ValueError(
                f"{call} takes a list with an entry for each of {self._size} ranks, "
                f"but got {len(tensors)}"
            )
        return tensors

    def _conclude(self, outputs: list[Tensor], *parts: Part) -> dist.Work:
        """Collectives end in order, and after a failure all fail, so the last stands for all."""
        finishes = [finish for _, finish in parts if finish]

        def finish_all() -> None:
            for finish in finishes:
                finish()

        return self._work(parts[-1][0], outputs, finish_all if finishes else None)

    def allreduce(
        self,
        tensors: list[Tensor],
        opts: object = None,
        *more: object,
        **keywords: object,
    ) -> dist.Work:
        # The commonest call skips the general way, which takes longer than a short allreduce.
        if isinstance(opts, c10d.AllreduceOptions) and len(tensors) == 1 and is_plain(tensors[0]):
            tensor = tensors[0]
            found = REDUCTIONS.get((tensor.dtype, hash(opts.reduceOp)))
            if found and not found[2] and opts.timeout <= NO_TIME:
                self._collectives += 1
                data, waits = (tensor.data_ptr(), tensor.numel()), not opts.asyncOp
                owners = tensor if waits else (tensor, tensor.untyped_storage())
                call = self._engine.collective(
                    "allreduce", found[0], found[1], 0, None, data, owners, self._timeout, waits
                )
                if call is None:
                    return DONE
                self._last = call
                return self._work(call, tensors, None)
        given = [] if opts is None else [opts]
        if self._others is not None and not is_on_cpu([tensors]):
            return self._others.allreduce(tensors, *given, *more, **keywords)
        return self._allreduce(tensors, *given, *more, **keywords)

    @collective(c10d.AllreduceOptions, (1,), "op", "timeout")
    def _allreduce(self, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> dist.Work:
        tensor, staging = _one(tensors, "all_reduce"), Staging()
        if tensor.layout is torch.sparse_coo and tensor.is_cpu:
            return self._allreduce_sparse(tensor, opts)
        return self._conclude(tensors, self._reduce(staging, staging.update(tensor), opts))

    def _reduce(
        self, staging: Staging, plain: Tensor, opts: ReducingOptions, root: int | None = None
    ) -> Part:
        dtype, op, divides = reduction(plain.dtype, opts.reduceOp)
        if divides and root in (None, self._rank):
            staging.divide(plain, self._size)
        kind, data = "allreduce" if root is None else "reduce", _elements(plain)
        return self._start(kind, opts, staging, None, data, root=root or 0, dtype=dtype, op=op)

    def _allreduce_sparse(self, tensor: Tensor, opts: ReducingOptions) -> dist.Work:
        """Gathers all ranks' entries, and adds them up in rank order."""
        if opts.reduceOp != dist.ReduceOp.SUM:
            raise dist.DistBackendError("sparse tensors can only be reduced by ReduceOp.SUM")
        own = tensor.detach().coalesce()
        sparse, dense = own.sparse_dim(), own.shape[own.sparse_dim() :]
        # The sizes of the later parts depend on this one, so it blocks.
        form = hash((sparse, own.element_size(), *own.shape))
        told = torch.tensor([[own._nnz(), form]] * self._size, device="cpu")
        staging = Staging()
        blocking = c10d.AllgatherOptions()
        blocking.asyncOp, blocking.timeout = False, opts.timeout
        self._start("allgather", blocking, staging, None, span(staging.read(told)))
        counts, forms = told.t().tolist()
        if set(forms) != {form}:
            raise dist.DistBackendError("the ranks' sparse tensors differ in shape or dtype")
        indices = own.indices().new_empty((sum(counts), sparse))
        values = own.values().new_empty((sum(counts), *dense))

        def add_up() -> None:
            with writing(tensor):
                every = torch.sparse_coo_tensor(
                    indices.t(), values, own.shape, device="cpu", check_invariants=True
                )
                tensor.copy_(every.coalesce())

        self._allgather(indices.split(counts), own.indices().t(), opts)
        call, _ = self._allgather(values.split(counts), own.values(), opts)
        return self._work(call, [tensor], add_up)

    @collective(c10d.AllreduceCoalescedOptions, (1,))
    def allreduce_coalesced(
        self, tensors: list[Tensor], opts: c10d.AllreduceCoalescedOptions
    ) -> dist.Work:
        if len({tensor.dtype for tensor in tensors}) != 1:
            raise ValueError("all_reduce_coalesced takes one or more tensors of one dtype")
        staging = Staging()
        return self._conclude(tensors, self._reduce(staging, staging.update_joined(tensors), opts))

    @collective(c10d.ReduceOptions, (1,), "root", "op", "timeout")
    def reduce(self, tensors: list[Tensor], opts: c10d.ReduceOptions) -> dist.Work:
        tensor, root = _one(tensors, "reduce"), self._check_rank(opts.rootRank, "destination")
        staging = Staging()
        plain = staging.update(tensor) if root == self._rank else staging.read(tensor)
        return self._conclude(tensors, self._reduce(staging, plain, opts, root))

    @collective(c10d.BroadcastOptions, (1,), "root", "timeout")
    def broadcast(self, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> dist.Work:
        tensor, root = _one(tensors, "broadcast"), self._check_rank(opts.rootRank, "source")
        staging = Staging()
        plain = staging.read(tensor) if root == self._rank else staging.write([tensor])[0]
        part = self._start("bcast", opts, staging, None, span(plain), root=root)
        return self._conclude(tensors, part)

    def _allgather(self, outputs: Sequence[Tensor], input: Tensor, opts: Options) -> Part:
        staging = Staging()
        own = span(staging.read(input))
        whole, each = blocks(staging.write(outputs))
        return self._start("allgatherv", opts, staging, own, whole, received=each)

    @collective(c10d.AllgatherOptions, (2, 1), "timeout")
    def allgather(
        self,
        output_tensors: list[list[Tensor]],
        input_tensors: list[Tensor],
        opts: c10d.AllgatherOptions,
    ) -> dist.Work:
        outputs = self._for_each_rank(_one(output_tensors, "all_gather"), "all_gather")
        input = _one(input_tensors, "all_gather")
        _check_fit("all_gather", [outputs[self._rank]], input, 1)
        return self._conclude(list(outputs), self._allgather(outputs, input, opts))

    @collective(c10d.AllgatherOptions, (2, 1))
    def allgather_coalesced(
        self,
        output_lists: list[list[Tensor]],
        input_list: list[Tensor],
        opts: c10d.AllgatherOptions,
    ) -> dist.Work:
        call = "all_gather_coalesced"
        self._for_each_rank(output_lists, call)
        if not input_list or any(len(outputs) != len(input_list) for outputs in output_lists):
            raise ValueError(f"{call} takes inputs, and for each rank an output for each of them")
        pairs = list(zip(zip(*output_lists, strict=True), input_list, strict=True))
        for outputs, input in pairs:
            _check_fit(call, outputs, input, 1)
        parts = [self._allgather(outputs, input, opts) for outputs, input in pairs]
        return self._conclude([it for outputs in output_lists for it in outputs], *parts)

    def _allgather_into(self, output: Tensor, input: Tensor, opts: Options) -> Part:
        staging = Staging()
        # FSDP gathers in place.
        are_plain = is_plain(output) and is_plain(input)
        if are_plain and input.data_ptr() == output.data_ptr() + self._rank * input.nbytes:
            return self._start("allgather", opts, staging, None, span(staging.read(output)))
        own = span(staging.read(input))
        return self._start("allgather", opts, staging, own, span(staging.write([output])[0]))

    @collective(c10d.AllgatherOptions, (0, 0))
    def _allgather_base(
        self, output: Tensor, input: Tensor, opts: c10d.AllgatherOptions
    ) -> dist.Work:
        _check_fit("all_gather_into_tensor", [output], input, self._size)
        return self._conclude([output], self._allgather_into(output, input, opts))

    @collective(c10d.AllgatherOptions, (1, 1))
    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> dist.Work:
        pairs = list(zip(outputs, inputs, strict=True))
        for output, input in pairs:
            _check_fit("all_gather_into_tensor", [output], input, self._size)
        return self._conclude(outputs, *(self._allgather_into(*pair, opts) for pair in pairs))

    @collective(c10d.GatherOptions, (2, 1), "root", "timeout")
    def gather(
        self,
        output_tensors: list[list[Tensor]],
        input_tensors: list[Tensor],
        opts: c10d.GatherOptions,
    ) -> dist.Work:
        input, root = _one(input_tensors, "gather"), self._check_rank(opts.rootRank, "destination")
        outputs: Sequence[Tensor] = []
        if root == self._rank:
            outputs = self._for_each_rank(_one(output_tensors, "gather"), "gather")
            _check_fit("gather", outputs, input, 1)
        staging = Staging()
        own = span(staging.read(input))
        whole, each = blocks(staging.write(outputs))
        part = self._start("gatherv", opts, staging, own, whole, root=root, received=each)
        return self._conclude(list(outputs), part)

    @collective(c10d.ScatterOptions, (1, 2), "root", "timeout")
    def scatter(
        self,
        output_tensors: list[Tensor],
        input_tensors: list[list[Tensor]],
        opts: c10d.ScatterOptions,
    ) -> dist.Work:
        output, root = _one(output_tensors, "scatter"), self._check_rank(opts.rootRank, "source")
        inputs: Sequence[Tensor] = []
        if root == self._rank:
            inputs = self._for_each_rank(_one(input_tensors, "scatter"), "scatter")
            _check_fit("scatter", inputs, output, 1)
        staging = Staging()
        whole, each = blocks([staging.read(input) for input in inputs])
        own = span(staging.write([output])[0])
        part = self._start("scatterv", opts, staging, whole, own, root=root, sent=each)
        return self._conclude(output_tensors, part)

    def _reduce_scatter(
        self, output: Tensor, input: Tensor, opts: ReducingOptions, counts: Sequence[int] = ()
    ) -> Part:
        dtype, op, divides = reduction(output.dtype, opts.reduceOp)
        staging = Staging()
        whole = _elements(staging.read(input))
        own = staging.write([output])[0]
        if divides:
            staging.divide(own, self._size)
        kind, sent = "reduce_scatterv" if counts else "reduce_scatter", _end_to_end(counts)
        return self._start(
            kind, opts, staging, whole, _elements(own), dtype=dtype, op=op, sent=sent
        )

    @collective(c10d.ReduceScatterOptions, (1, 2), "op", "timeout")
    def reduce_scatter(
        self,
        output_tensors: list[Tensor],
        input_tensors: list[list[Tensor]],
        opts: c10d.ReduceScatterOptions,
    ) -> dist.Work:
        output = _one(output_tensors, "reduce_scatter")
        inputs = self._for_each_rank(_one(input_tensors, "reduce_scatter"), "reduce_scatter")
        joined, counts = join(inputs), [input.numel() for input in inputs]
        _check_fit("reduce_scatter", [joined.split(counts)[self._rank]], output, 1)
        return self._conclude(output_tensors, self._reduce_scatter(output, joined, opts, counts))

    @collective(c10d.ReduceScatterOptions, (0, 0))
    def _reduce_scatter_base(
        self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions
    ) -> dist.Work:
        _check_fit("reduce_scatter_tensor", [input], output, self._size)
        return self._conclude([output], self._reduce_scatter(output, input, opts))

    @collective(c10d.ReduceScatterOptions, (1, 1))
    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.ReduceScatterOptions
    ) -> dist.Work:
        pairs = list(zip(outputs, inputs, strict=True))
        for output, input in pairs:
            _check_fit("reduce_scatter_tensor", [input], output, self._size)
            reduction(output.dtype, opts.reduceOp)
        return self._conclude(outputs, *(self._reduce_scatter(*pair, opts) for pair in pairs))

    def _splits(self, tensor: Tensor, rows: Sequence[int], role: str) -> list[Span]:
        """The bytes for each rank, where it gets `rows` of the first dimension, or its share."""
        total = len(tensor) if tensor.dim() else 1
        rows = rows or [total // self._size] * self._size
        if len(rows) != self._size or sum(rows) != total or min(rows) < 0:
            raise ValueError(
                f"all_to_all_single cannot split the {total} rows of its {role} among "
                f"{self._size} ranks as {list(rows)}"
            )
        return _end_to_end([count * (tensor.nbytes // max(total, 1)) for count in rows])

    def _check_own_block(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        if sent[self._rank][1] != received[self._rank][1]:
            raise ValueError(
                f"in all_to_all, rank {self._rank} sends {sent[self._rank][1]} bytes to itself, "
                f"but expects {received[self._rank][1]}"
            )

    @collective(c10d.AllToAllOptions, (0, 0), "timeout")
    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: c10d.AllToAllOptions,
    ) -> dist.Work:
        staging = Staging()
        source, target = staging.read(input), staging.write([output])[0]
        sent = self._splits(source, input_split_sizes, "input")
        received = self._splits(target, output_split_sizes, "output")
        self._check_own_block(sent, received)
        # A rank whose own splits are even cannot know whether the others' are.
        spans = span(source), span(target)
        part = self._start("alltoallv", opts, staging, *spans, sent=sent, received=received)
        return self._conclude([output], part)

    @collective(c10d.AllToAllOptions, (1, 1), "timeout")
    def alltoall(
        self, output_tensors: list[Tensor], input_tensors: list[Tensor], opts: c10d.AllToAllOptions
    ) -> dist.Work:
        staging = Staging()
        inputs = self._for_each_rank(input_tensors, "all_to_all")
        source, sent = blocks([staging.read(input) for input in inputs])
        target, received = blocks(staging.write(self._for_each_rank(output_tensors, "all_to_all")))
        self._check_own_block(sent, received)
        part = self._start("alltoallv", opts, staging, source, target, sent=sent, received=received)
        return self._conclude(output_tensors, part)

    @collective(c10d.BarrierOptions, (), "timeout")
    def barrier(self, opts: c10d.BarrierOptions) -> dist.Work:
        """As with Gloo, the results of all earlier collectives are in place after it."""
        earlier = self._notifier.unsettled()

        def settle_earlier() -> None:
            for work in earlier:
                work.settle()

        call, _ = self._start("barrier", opts, Staging(), None, NOTHING)
        return self._work(call, [], settle_earlier if earlier else None)

    def _send(self, tensor: Tensor, to: int, tag: int) -> Message:
        staging = Staging()
        data = span(staging.read(tensor))
        call = self._engine.send(to, tag, data, staging.owners(), self._timeout)
        return Message(call, [tensor], None, self._notifier)

    def _recv(self, tensor: Tensor, source: int | None, tag: int) -> Message:
        # A shorter message leaves the rest of the tensor as it was.
        staging = Staging()
        data = span(staging.update(tensor))
        call = self._engine.recv(source, tag, data, staging.owners(), self._timeout)
        return Message(call, [tensor], staging.finish(), self._notifier)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        if self._others is not None and not is_on_cpu(tensors):
            return self._others.send(tensors, dstRank, tag)
        to = self._check_rank(dstRank, "destination")
        return self._send(_one(tensors, "send"), to, _check_tag(tag))

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        if self._others is not None and not is_on_cpu(tensors):
            return self._others.recv(tensors, srcRank, tag)
        source = self._check_rank(srcRank, "source")
        return self._recv(_one(tensors, "recv"), source, _check_tag(tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        if self._others is not None and not is_on_cpu(tensors):
            return self._others.recv_anysource(tensors, tag)
        return self._recv(_one(tensors, "recv"), None, _check_tag(tag))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Rank 0 waits so long for the others, and all then learn who was missing."""
        self._monitored_barriers += 1
        tag, limit = BARRIER_TAGS + self._monitored_barriers, self._timeout
        if timeout is not None and timeout >= NO_TIME:
            limit = timeout.total_seconds()
        nothing = torch.empty(0, device="cpu")
        missing = torch.zeros(self._size, dtype=torch.bool, device="cpu")
        if self._rank > 0:
            self._send(nothing, 0, tag).wait()
            self._recv(missing, 0, tag).wait()
        else:
            deadline, others = time.monotonic() + limit, range(1, self._size)
            for rank, arrival in [(rank, self._recv(nothing, rank, tag)) for rank in others]:
                arrival.settle(max(deadline - time.monotonic(), 0))
                missing[rank] = not (arrival.is_completed() and arrival.is_success())
            for rank, verdict in [(rank, self._send(missing, rank, tag)) for rank in others]:
                if not missing[rank]:
                    verdict.wait()
        if ranks := missing.nonzero().flatten().tolist():
            named = ", ".join(map(str, ranks if wait_all_ranks else ranks[:1]))
            raise dist.DistBackendError(
                f"Rank{'s' if wait_all_ranks else ''} {named} failed to pass monitoredBarrier "
                f"in {limit * 1000:.0f} ms"
            )


def _check_tag(tag: int) -> int:
    if not 0 <= tag < BARRIER_TAGS:
        raise ValueError(f"the tag is {tag}, but must be from 0 to {BARRIER_TAGS - 1}")
    return tag
