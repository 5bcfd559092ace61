"""Seeded random calls, each made through prun and through Gloo, must give the same tensors.

Gloo gets contiguous tensors, since it misreads some others. Values are small whole numbers, so
that the order of a reduction cannot matter. `SEED` and `CALLS` give other and longer runs.
"""

import os
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed import ReduceOp

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128]
SHAPES = [(), (0,), (1,), (7,), (3, 5), (2, 3, 4), (257, 3), (9001,), (301, 233)]

Result = tuple[list[Tensor], Any]


@dataclass
class Case:
    """One call's choices. `shared` draws alike on all ranks."""

    group: dist.ProcessGroup
    shared: random.Random
    own: random.Random
    is_prun: bool

    def __post_init__(self) -> None:
        self.rank, self.size = self.group.rank(), self.group.size()
        self.dtype, self.shape = self.shared.choice(DTYPES), self.shared.choice(SHAPES)
        self.root = self.shared.randrange(self.size)
        # The ranks need not agree on these.
        self.how = {"group": self.group, "async_op": self.own.random() < 0.5}

    def real(self) -> None:
        """For the calls in which Gloo takes no complex numbers."""
        self.dtype = self.dtype.to_real()

    def op(self) -> ReduceOp:
        ops = [ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        more = [ReduceOp.AVG] if self.dtype in FLOATS else bitwise
        return self.shared.choice([ReduceOp.SUM, *([] if self.dtype.is_complex else ops + more)])

    def tensor(self, shape: tuple[int, ...] | None = None) -> Tensor:
        shape = self.shape if shape is None else shape
        generator = torch.Generator().manual_seed(self.own.getrandbits(32))
        values = torch.randint(-3, 4, shape, generator=generator)
        values = (values * (1 + 2j) if self.dtype.is_complex else values).to(self.dtype)
        layout = self.own.choice(["plain", "plain", "strided", "transposed", "offset"])
        if not self.is_prun or layout == "plain":
            return values
        if layout == "strided":
            return values.new_empty((*shape, 2))[..., 1].copy_(values)
        if layout == "offset":
            return values.new_empty(values.numel() + 1)[1:].view(shape).copy_(values)
        backwards = list(range(len(shape)))[::-1]
        return values.new_empty(shape[::-1]).permute(backwards).copy_(values)

    def tensors(self) -> list[Tensor]:
        return [self.tensor() for _ in range(self.size)]

    def rows(self, count: int) -> Tensor:
        return self.tensor((count, *self.shape[1:]))


def all_reduce(c: Case) -> Result:
    tensor = c.tensor()
    return [tensor], dist.all_reduce(tensor, c.op(), **c.how)


def all_reduce_coalesced(c: Case) -> Result:
    tensors = [c.tensor(), c.tensor((3, 2)), c.tensor()]
    return tensors, dist.all_reduce_coalesced(tensors, c.op(), **c.how)


def all_reduce_sparse(c: Case) -> Result:
    c.dtype = c.shared.choice([torch.float32, torch.float64, torch.int64])
    dense = c.tensor((6, 4, 3)) * (c.tensor((6, 1, 1)) > c.own.randint(-1, 3))
    tensor = dense.contiguous().to_sparse(c.shared.randint(1, 3))
    return [tensor], dist.all_reduce(tensor, **c.how)


def reduce(c: Case) -> Result:
    c.real()
    tensor, op = c.tensor(), c.op()
    # Gloo's reduce has no mean, and leaves partial results on the other ranks.
    if not c.is_prun:
        return [tensor] * (c.rank == c.root), dist.all_reduce(tensor, op, **c.how)
    return [tensor] * (c.rank == c.root), dist.reduce(tensor, op=op, group_dst=c.root, **c.how)


def broadcast(c: Case) -> Result:
    tensor = c.tensor()
    return [tensor], dist.broadcast(tensor, group_src=c.root, **c.how)


def all_gather(c: Case) -> Result:
    outputs = c.tensors()
    input = outputs[c.rank] if c.own.random() < 0.3 else c.tensor()
    return outputs, dist.all_gather(outputs, input, **c.how)


def all_gather_coalesced(c: Case) -> Result:
    outputs = [[c.tensor(), c.tensor((2, 3))] for _ in range(c.size)]
    work = dist.all_gather_coalesced(outputs, [c.tensor(), c.tensor((2, 3))], **c.how)
    return [tensor for each in outputs for tensor in each], work


def all_gather_into_tensor(c: Case) -> Result:
    rows = c.shape[0] if c.shape and c.shape[0] else 1
    output, input = c.rows(rows * c.size), c.rows(rows)
    if c.own.random() < 0.4:
        input = output[c.rank * rows :][:rows]
    return [output], dist.all_gather_into_tensor(output, input, **c.how)


def gather(c: Case) -> Result:
    c.real()
    outputs = c.tensors() if c.rank == c.root else []
    return outputs, dist.gather(c.tensor(), outputs, group_dst=c.root, **c.how)


def scatter(c: Case) -> Result:
    output, inputs = c.tensor(), c.tensors() if c.rank == c.root else []
    return [output], dist.scatter(output, inputs, group_src=c.root, **c.how)


def reduce_scatter(c: Case) -> Result:
    c.real()
    output = c.tensor()
    return [output], dist.reduce_scatter(output, c.tensors(), c.op(), **c.how)


def reduce_scatter_tensor(c: Case) -> Result:
    c.real()
    rows = c.shape[0] if c.shape and c.shape[0] else 1
    output, input = c.rows(rows), c.rows(rows * c.size)
    if c.own.random() < 0.3:
        output = input[c.rank * rows :][:rows]
    return [output], dist.reduce_scatter_tensor(output, input, c.op(), **c.how)


def uneven_rows(c: Case) -> tuple[list[int], list[int]]:
    most = c.shape[0] if c.shape else 1
    rows = [[c.shared.randint(0, most) for _ in range(c.size)] for _ in range(c.size)]
    return rows[c.rank], [each[c.rank] for each in rows]


def all_to_all_single(c: Case) -> Result:
    sent, received = uneven_rows(c)
    if c.shared.random() < 0.4:
        output = c.rows(3 * c.size)
        return [output], dist.all_to_all_single(output, c.rows(3 * c.size), **c.how)
    output = c.rows(sum(received))
    return [output], dist.all_to_all_single(output, c.rows(sum(sent)), received, sent, **c.how)


def all_to_all(c: Case) -> Result:
    sent, received = uneven_rows(c)
    inputs, outputs = [c.rows(rows) for rows in sent], [c.rows(rows) for rows in received]
    if c.is_prun:
        return outputs, dist.all_to_all(outputs, inputs, **c.how)
    joined = torch.cat(outputs)
    work = dist.all_to_all_single(joined, torch.cat(inputs), received, sent, **c.how)
    return list(joined.split(received)), work


def coalescing_manager(c: Case) -> Result:
    c.real()
    outputs, is_gather = [c.rows(2 * c.size), c.rows(c.size)], c.shared.random() < 0.5
    with dist._coalescing_manager(c.group, async_ops=True) as manager:
        for output in outputs:
            if is_gather:
                dist.all_gather_into_tensor(output, c.rows(len(output) // c.size), c.group)
            else:
                dist.reduce_scatter_tensor(output, c.rows(len(output) * c.size), group=c.group)
    return outputs, manager


def functional_collectives(c: Case) -> Result:
    c.dtype = torch.float32
    summed = functional.all_reduce(c.rows(2 * c.size), "sum", c.group)
    share = functional.reduce_scatter_tensor(summed, "max", 0, c.group)
    whole = functional.all_gather_tensor(share + c.rank, 0, c.group)
    swapped = functional.all_to_all_single(whole, None, None, c.group)
    told = functional.broadcast(swapped * 2, c.root, c.group)
    into = torch.empty(c.size * told.numel())
    ops = torch.ops._c10d_functional
    ops.all_gather_into_tensor_out((told + c.rank).view(-1), c.size, c.group.group_name, out=into)
    # An ordinary call takes a result that has not been waited for.
    again = functional.all_reduce(swapped + 1, "min", c.group)
    dist.all_reduce(again, group=c.group)
    return [swapped + 0, ops.wait_tensor(into), again + 0], None


def messages(c: Case) -> Result:
    if c.size == 1:
        return [], None
    right, left = (c.rank + 1) % c.size, (c.rank - 1) % c.size
    # Gloo cannot receive an empty message from any source.
    first, second, third = c.tensor(), c.tensor(), c.rows(2)
    operations = [
        dist.P2POp(dist.isend, c.tensor(), group=c.group, tag=1, group_peer=right),
        dist.P2POp(dist.isend, c.tensor(), group=c.group, tag=2, group_peer=right),
        dist.P2POp(dist.irecv, second, group=c.group, tag=2, group_peer=left),
        dist.P2POp(dist.irecv, first, group=c.group, tag=1, group_peer=left),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    sending = dist.isend(c.rows(2), group=c.group, tag=3, group_dst=right)
    sender = dist.recv(third, group=c.group, tag=3)
    sending.wait()
    return [first, second, third, torch.tensor(sender)], None


def objects(c: Case) -> Result:
    def mine() -> str:
        return "x" * c.own.randrange(300)

    everyone, at_root, told, share = [""] * c.size, [""] * c.size, [mine(), mine()], [""]
    dist.all_gather_object(everyone, mine(), c.group)
    dist.gather_object(mine(), at_root if c.rank == c.root else None, None, c.group, c.root)
    dist.broadcast_object_list(told, group=c.group, group_src=c.root)
    dist.scatter_object_list(share, [mine() for _ in everyone], None, c.group, c.root)
    passed = [mine()]
    if c.rank == 0 and c.size > 1:
        dist.send_object_list(passed, group=c.group, group_dst=1)
    elif c.rank == 1:
        dist.recv_object_list(passed, group=c.group, group_src=0)
    return [torch.tensor([len(it) for it in everyone + at_root + told + share + passed])], None


def barriers(c: Case) -> Result:
    dist.monitored_barrier(c.group)
    return [], dist.barrier(**c.how)


CALLS: list[Callable[[Case], Result]] = [
    all_reduce,
    all_reduce,
    all_reduce_coalesced,
    all_reduce_sparse,
    reduce,
    broadcast,
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    gather,
    scatter,
    reduce_scatter,
    reduce_scatter_tensor,
    all_to_all_single,
    all_to_all,
    coalescing_manager,
    functional_collectives,
    messages,
    objects,
    barriers,
]


def compare(name: str, ours: list[Tensor], theirs: list[Tensor]) -> None:
    for got, wanted in zip(ours, theirs, strict=True):
        if wanted.is_sparse:
            got, wanted = got.to_dense(), wanted.to_dense()
        if wanted.dtype == torch.bool:
            # Gloo's sum of two True is a byte of 2.
            wanted = wanted.view(torch.uint8) != 0
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=lambda it: f"{name}: {it}")


def run(gloo: dist.ProcessGroup) -> None:
    warnings.filterwarnings("ignore", ".*will be deprecated")
    rank, size = dist.get_rank(), dist.get_world_size()
    pairs = [(dist.group.WORLD, gloo)] * 3
    for ranks in [[0, size - 1], [size - 1]]:
        pairs.append((dist.new_group(ranks), dist.new_group(ranks, backend="gloo")))
    seed, in_flight = int(os.environ.get("SEED", "1")), []
    chooser, calls = random.Random(seed), int(os.environ.get("CALLS", "200"))
    for number in range(calls):
        call, (ours, theirs) = CALLS[number % len(CALLS)], chooser.choice(pairs)
        name = f"{call.__name__}, call {number} of seed {seed}"
        if isinstance(ours, dist.ProcessGroup):
            cases = [
                Case(group, random.Random(name), random.Random(f"{name} {rank}"), group is ours)
                for group in (theirs, ours)
            ]
            wanted, work = call(cases[0])
            if work is not None:
                work.wait()
            in_flight.append((name, wanted, *call(cases[1])))
        # Some of prun's calls stay in flight while others are made, and are waited for last first.
        if chooser.random() < 0.3 or number == calls - 1:
            while in_flight:
                name, wanted, got, work = in_flight.pop()
                if work is not None:
                    work.wait()
                compare(name, got, wanted)
