"""What comparing results with Gloo's does not show: overlap, futures, and refused calls.

Where the order of two ranks' steps matters, a barrier of Gloo's sets it, during which no thread of
the program is in prun.
"""

import gc
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.multiprocessing.reductions import StorageWeakRef

LONG = 1 << 20


def raises(
    kind: type[Exception], text: str, call: Callable[..., object], *arguments: object
) -> None:
    try:
        call(*arguments)
    except kind as error:
        assert text in str(error), f"{text!r} is not in {error!r}"
    else:
        raise AssertionError(f"{call} did not raise {text!r}")


def work_goes_on_while_its_caller_is_elsewhere(
    rank: int, size: int, gloo: dist.ProcessGroup
) -> None:
    tensor, received = torch.ones(LONG), torch.zeros(LONG)
    if rank == 0:
        works = [dist.all_reduce(tensor, async_op=True), dist.irecv(received, 1)]
        assert not any(work.is_completed() for work in works)
        raises(dist.DistBackendError, "timed out", works[0].wait, timedelta(milliseconds=1))
    dist.barrier(gloo)
    if rank > 0:
        dist.all_reduce(tensor)
    if rank == 1:
        dist.send(tensor, 0)
    dist.barrier(gloo)
    if rank == 0:
        assert works[0].wait() and works[1].wait() and works[1]._source_rank() == 1
        assert works[0].result()[0] is tensor and received.eq(size).all()
    assert tensor.eq(size).all()


def a_waiting_collective_holds_up_no_message(rank: int, size: int, gloo: dist.ProcessGroup) -> None:
    tensor, message = torch.ones(3), torch.full((LONG,), float(rank))
    if rank == 0:
        waiting = threading.Thread(target=dist.all_reduce, args=(tensor,))
        waiting.start()
        dist.send(message, 1)
        waiting.join()
    else:
        if rank == 1:
            assert dist.recv(message) == 0 and message.eq(0).all()
        dist.all_reduce(tensor)
    assert tensor.eq(size).all()


def futures_and_copies_need_no_wait(rank: int, size: int, gloo: dist.ProcessGroup) -> None:
    strided, seen, called = torch.ones(5, 2)[:, 0], [], threading.Event()
    if rank > 0:
        dist.barrier(gloo)
    future = dist.all_reduce(strided, async_op=True).get_future()
    future.then(lambda done: (seen.extend(done.value()[0].tolist()), called.set()))
    if rank == 0:
        dist.barrier(gloo)
    assert called.wait(200) and seen == [size] * 5
    dist.all_reduce(strided, async_op=True)
    dist.barrier()
    assert strided.eq(size * size).all()


def a_dropped_work_keeps_its_tensor_and_then_frees_it(
    rank: int, size: int, gloo: dist.ProcessGroup
) -> None:
    tensor = torch.ones(LONG)
    alive = weakref.ref(tensor)
    if rank == 0:
        dist.all_reduce(tensor, async_op=True)
        del tensor
        assert alive() is not None
    dist.barrier(gloo)
    if rank > 0:
        dist.all_reduce(tensor)
        assert tensor.eq(size).all()
        del tensor
    dist.barrier()
    gc.collect()
    assert alive() is None


def a_call_keeps_the_memory_that_its_tensor_gives_up(
    rank: int, size: int, gloo: dist.ProcessGroup
) -> None:
    tensors = [torch.ones(LONG) for _ in range(3)]
    memory = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    if rank > 0:
        dist.barrier(gloo)
    works = [
        dist.all_reduce(tensors[0], async_op=True),
        dist.broadcast(tensors[1], 1, async_op=True),
    ]
    if rank == 0:
        works.append(dist.irecv(tensors[2], 1))
        for tensor in tensors:
            tensor.data = torch.ones(1)
        assert not any(each.expired() for each in memory)
        dist.barrier(gloo)
    elif rank == 1:
        dist.send(tensors[2], 0)
    for work in works:
        work.wait()


def a_compiled_graph_can_wait_for_an_eager_call(
    rank: int, size: int, gloo: dist.ProcessGroup
) -> None:
    first, second = torch.ones(LONG), torch.ones(3)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(first, async_op=True)
        dist.all_reduce(second, async_op=True).wait()
        assert torch._C._distributed_c10d._get_work_registry_size() == 1
        assert functional.wait_tensor(first).eq(size).all()
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


def unusual_tensors(rank: int, size: int, gloo: dist.ProcessGroup) -> None:
    parameter = torch.nn.Parameter(torch.ones(3, 2).t())
    dist.all_reduce(parameter, ReduceOp.AVG, async_op=True).wait()
    assert parameter.eq(1).all() and parameter.grad_fn is None
    with torch.inference_mode():
        inferred = torch.ones(3, 2).t()
        dist.all_reduce(inferred, async_op=True).get_future().wait()
    assert inferred.eq(size).all()
    conjugate = torch.tensor([1 + 2j * rank]).conj()
    dist.reduce(conjugate, 0)
    assert rank > 0 or conjugate.item() == size - 1j * size * (size - 1)
    uneven = [torch.empty(each, dtype=torch.float8_e4m3fn) for each in range(size)]
    dist.all_gather(uneven, torch.full((rank,), rank).to(torch.float8_e4m3fn))
    assert [it.float().tolist() for it in uneven] == [[each] * each for each in range(size)]
    with torch.autocast("cpu", torch.bfloat16):
        half = torch.ones(1, dtype=torch.float16)
        dist.reduce_scatter(half, [half] * size)
    assert half.item() == size
    short = torch.tensor([rank + 1, -7], dtype=torch.int16)
    dist.all_reduce(short, ReduceOp.AVG)
    assert short.tolist() == [(size + 1) // 2, -7]


def the_short_forms_of_the_methods(rank: int, size: int, gloo: dist.ProcessGroup) -> None:
    group, tensor = dist.group.WORLD, torch.tensor([rank])
    group.allreduce(tensor, op=ReduceOp.MAX).wait()
    group.allreduce([tensor]).wait()
    group.reduce(tensor, 1, ReduceOp.SUM).wait()
    group.broadcast(tensor, root=1, timeout=timedelta(minutes=3)).wait()
    everyone = [torch.tensor([0]) for _ in range(size)]
    group.allgather(everyone, tensor).wait()
    group.barrier().wait()
    assert torch.cat(everyone).tolist() == [(size - 1) * size * size] * size
    assert (group.name(), dist.get_backend(), group._device_types[0].type) == (
        "prun",
        "prun",
        "cpu",
    )


def a_refused_call_leaves_the_group_usable(rank: int, size: int, gloo: dist.ProcessGroup) -> None:
    tensor, failure = torch.ones(size), dist.DistBackendError
    raises(
        failure,
        "BAND cannot be used on tensors of torch.float32",
        dist.all_reduce,
        tensor,
        ReduceOp.BAND,
    )
    raises(failure, "takes CPU tensors", dist.all_reduce, tensor.to("meta"))
    raises(failure, "takes dense tensors", dist.broadcast, tensor.to_sparse(), 0)
    raises(failure, "differ in shape", dist.all_reduce, torch.ones(rank + 1).to_sparse())
    raises(ValueError, f"group has {size} ranks", dist.broadcast, tensor, size)
    raises(ValueError, "an entry for each", dist.all_gather, [tensor], tensor)
    raises(ValueError, f"needs {size * size} elements", dist.all_gather_into_tensor, tensor, tensor)
    raises(ValueError, "cannot split", dist.all_to_all_single, tensor, torch.ones(size + 1))
    freed = torch.ones(size)
    freed.untyped_storage().resize_(0)
    raises(failure, "is null", dist.all_reduce, freed)
    raises(failure, "storage was freed", dist.all_to_all_single, tensor, freed)
    raises(failure, "storage was freed", dist.isend, freed, (rank + 1) % size)
    raises(ValueError, "the tag is -1", dist.isend, tensor, 0, None, -1)
    if rank == 0:
        dist.send(torch.ones(size + 1), 1)
    elif rank == 1:
        raises(failure, f"the buffer holds {4 * size}", dist.recv, torch.ones(size), 0)
    dist.all_reduce(tensor)
    assert tensor.eq(size).all()


def run(gloo: dist.ProcessGroup) -> None:
    for scene in [
        work_goes_on_while_its_caller_is_elsewhere,
        a_waiting_collective_holds_up_no_message,
        futures_and_copies_need_no_wait,
        a_dropped_work_keeps_its_tensor_and_then_frees_it,
        a_call_keeps_the_memory_that_its_tensor_gives_up,
        a_compiled_graph_can_wait_for_an_eager_call,
        unusual_tensors,
        the_short_forms_of_the_methods,
        a_refused_call_leaves_the_group_usable,
    ]:
        scene(dist.get_rank(), dist.get_world_size(), gloo)
