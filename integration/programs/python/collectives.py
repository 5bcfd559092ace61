"""Ranks that use the package's collectives: collectives.py SCENE. Each prints "ok" at its end."""

import array
import atexit
import contextlib
import ctypes
import functools
import gc
import mmap
import operator
import os
import random
import signal
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import prun


@contextlib.contextmanager
def raises(kind: type[BaseException], words: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} with {words!r}")


def await_file(name: str) -> None:
    while not Path(name).exists():
        time.sleep(0.002)


def ints(*values: int) -> "array.array[int]":
    return array.array("q", values)


def one_round(team: prun.Team, draw: random.Random) -> None:
    """Every collective once. All ranks draw the same numbers, and so know the right results."""
    me, size, root = team.rank, team.size, draw.randrange(team.size)
    code, count = draw.choice("hilqHILQfd"), draw.choice([0, 1, 5, 700])
    op, combine = draw.choice([("sum", operator.add), ("min", min), ("max", max)])
    calls = draw.choice([team, team.nonblocking])
    counts = [draw.randrange(count + 1) for _ in range(size)]
    data = [draw.choices(range(100), k=count * size) for _ in range(size)]
    mine, whole = data[me], count * size

    def of(values: Sequence[int]) -> "array.array[int]":
        return array.array(code, values)

    def check(
        name: str, given: object, wanted: Sequence[int], *more: object, **named: object
    ) -> None:
        output = of([111] * len(wanted))
        if request := getattr(calls, name)(given, output, *more, **named):
            request.wait()
        assert list(output) == list(wanted), (name, code, count, op, root)

    def combined(rows: Sequence[Sequence[int]]) -> list[int]:
        return [functools.reduce(combine, column) for column in zip(*rows, strict=True)]

    def block(row: Sequence[int], rank: int) -> Sequence[int]:
        return row[rank * count :][:count]

    def uneven(row: Sequence[int], rank: int) -> Sequence[int]:
        return row[sum(counts[:rank]) :][: counts[rank]]

    def if_root(wanted: Sequence[int]) -> Sequence[int]:
        return wanted if me == root else []

    total, parts = combined(data), [x for r in range(size) for x in data[r][: counts[r]]]
    joined = [x for row in data for x in row]
    check("allreduce", of(mine), total, op=op)
    check("reduce", of(mine), if_root(total), op=op, root=root)
    check("scan", of(mine), combined(data[: me + 1]), op=op)
    check("exscan", of(mine), combined(data[:me]) if me else [111] * whole, op=op)
    check("allgather", of(mine), joined)
    check("gather", of(mine), if_root(joined), root=root)
    check("scatter", of(mine) if me == root else None, block(data[root], me), root=root)
    check("alltoall", of(mine), [x for row in data for x in block(row, me)])
    check("reduce_scatter", of(mine), block(total, me), op=op)
    check("allgatherv", of(mine[: counts[me]]), parts, counts)
    check("gatherv", of(mine[: counts[me]]), if_root(parts), if_root(counts) or None, root=root)
    check("scatterv", of(mine), uneven(data[root], me), counts, root=root)
    check("reduce_scatterv", of(mine), uneven(total, me), counts, op=op)
    offsets = [rank * count for rank in range(size)]
    wanted = [x for row in data for x in block(row, me)[: counts[me]]]
    check("alltoallv", of(mine), wanted, counts, [counts[me]] * size, offsets=offsets)

    both = of(mine)
    team.allreduce(both, op=op)
    assert list(both) == total
    both = of(mine)
    team.bcast(both, root=root)
    assert list(both) == data[root]
    both = of(mine)
    team.allgather(both, both)
    assert list(both) == [x for rank in range(size) for x in block(data[rank], rank)]


def results() -> None:
    assert not {"numpy", "torch", "asyncio", "subprocess"} & set(sys.modules)
    world, draw = prun.world(), random.Random(22)
    assert (world.rank, world.size) == (int(os.environ["PRUN_RANK"]), 3)
    for _ in range(25):
        one_round(world, draw)
    pair = world.split(None if world.rank == 1 else -7, key=-world.rank)
    assert (pair is None) == (world.rank == 1)
    if pair:
        assert (pair.rank, pair.size) == (1 - world.rank // 2, 2)
        one_round(pair, random.Random(1))
        one_round(pair.subset([1, 0]), random.Random(2))

    # What a rank only gives may be in memory that faults when it is written.
    frozen = mmap.mmap(-1, 1 << 20, prot=mmap.PROT_READ)
    ones = bytearray(b"\1") * len(frozen)
    world.reduce(ones if world.rank == 1 else frozen, root=1)
    assert ones.count(1) == len(ones)
    world.bcast(frozen if world.rank == 0 else ones)
    assert world.rank == 0 or ones.count(0) == len(ones)

    unaligned = memoryview(bytearray(8 * 99 + 1))[1:].cast("d")
    unaligned[98] = world.rank
    world.allreduce(unaligned, op="average")
    assert unaligned[98] == 1
    flags = (ctypes.c_bool * 2)(True, False)
    world.allreduce(flags)
    assert bytes(flags) == b"\1\0"


def refusals() -> None:
    team, data = prun.world(), ints(1, 2)
    for kind, words, call in [
        (TypeError, "buffer protocol or DLPack, not list", lambda: team.allreduce([1])),
        (ValueError, "data is read-only", lambda: team.allreduce(b"12")),
        (ValueError, "output is read-only", lambda: team.allgather(b"1", b"12")),
        (ValueError, "not contiguous", lambda: team.allreduce(memoryview(bytearray(4))[::2])),
        (TypeError, "are I64, but the output's are U8", lambda: team.scan(data, bytearray(16))),
        (ValueError, "has 1 elements, but must have 2", lambda: team.allreduce(data, ints(0))),
        (ValueError, "overlap", lambda: team.allreduce(data, memoryview(data))),
        (ValueError, "choose from sum, product", lambda: team.allreduce(data, op="add")),
        (ValueError, "the root is 2", lambda: team.bcast(data, root=2)),
        (ValueError, "root must give the output", lambda: team.gather(data, None, root=team.rank)),
        (ValueError, "1 counts were given for 2", lambda: team.allgatherv(data, ints(0, 0), [2])),
        (ValueError, "but 1 offsets", lambda: team.allgatherv(data, data, [1, 1], offsets=[0])),
        (TypeError, "Python objects", lambda: team.bcast((ctypes.py_object * 1)())),
        (TypeError, "opaque", lambda: team.allreduce((ctypes.c_int32.__ctype_be__ * 1)())),
        (RuntimeError, "joined a job already", lambda: prun.join(0, 1, lambda own: [own])),
    ]:
        with raises(kind, words):
            call()
    # The team is still usable, and no refusal has kept the array from being resized.
    data.append(3)
    team.allreduce(data)
    assert data == ints(2, 4, 6)
    prun.leave()
    with raises(RuntimeError, "has left"):
        team.barrier()


def threads() -> None:
    """Rank 1 enters a barrier only once a second thread of rank 0 has run during that barrier."""
    team, data = prun.world(), ints(1)

    def intrude() -> None:
        with raises(RuntimeError, "only one thread at a time"):
            while True:
                # This leaves the lock free nearly all the time.
                time.sleep(0.01)
                with contextlib.suppress(ValueError):
                    team.bcast(data, root=9)
        Path("intruded").touch()

    if team.rank == 0:
        threading.Thread(target=intrude).start()
    else:
        await_file("intruded")
    while True:
        with contextlib.suppress(RuntimeError):
            team.barrier()
            break

    def in_thread(call: Callable[[], object]) -> None:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call).result()

    from concurrent.futures import ThreadPoolExecutor

    in_thread(lambda: team.allreduce(data))
    request = team.nonblocking.allreduce(data)
    with raises(RuntimeError, "another thread has requests in flight"):
        in_thread(request.wait)
    while not request.test():
        pass
    in_thread(lambda: team.allreduce(data))
    assert data == ints(8)


def dropped_request() -> None:
    """A request that is dropped keeps its array until the collective has ended, and no longer."""
    team, data = prun.world(), array.array("d", [1] * 100_000)
    if team.rank == 1:
        await_file("dropped")
        team.allreduce(data)
        assert data[-1] == 2
    else:
        team.nonblocking.allreduce(data)
        watch = weakref.ref(data)
        del data
        gc.collect()
        assert watch() is not None
        Path("dropped").touch()
    team.barrier()
    team.barrier()
    assert team.rank == 1 or watch() is None


def interrupted() -> None:
    team = prun.world()
    if team.rank == 0:
        seen: list[RuntimeError] = []

        def on_alarm(*_: object) -> None:
            # The team is refused to a handler that runs in the middle of a collective.
            try:
                prun.world()
            except RuntimeError as error:
                seen.append(error)
            # A handler that returns leaves the collective alone.
            if len(seen) == 2:
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.01)

        signal.signal(signal.SIGALRM, on_alarm)
        with raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            team.barrier()
        Path("interrupted").touch()
    await_file("interrupted")
    with raises(prun.CollectiveError, "rank 0 was interrupted by a signal"):
        team.barrier()
        team.barrier()
    # A new team of the same ranks works.
    team.subset([0, 1]).barrier()


def interrupted_send() -> None:
    """Rank 0 gets its long message back from a rank 1 that does not even look at it."""
    team, data = prun.world(), bytearray(32 << 20)
    team.bcast(data)
    if team.rank == 0:
        request = team.nonblocking.bcast(data)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            request.wait()
        Path("interrupted").touch()
    await_file("interrupted")


def lost_member() -> None:
    team = prun.world()
    if team.rank == 1:
        os._exit(3)
    try:
        team.allreduce(ints(1))
    except prun.CollectiveError as error:
        assert (error.kind, error.ranks) == ("member_lost", [1]), error.args
    else:
        raise AssertionError("no error")


def exit_handlers() -> None:
    """A handler that was registered before the join runs last of all, and still has the team."""

    def last_call() -> None:
        data = ints(1)
        prun.world().allreduce(data)
        os.write(1, f"sum {data[0]}\n".encode())

    atexit.register(last_call)
    team = prun.world()
    if os.fork() == 0:
        atexit.unregister(last_call)
        with raises(RuntimeError, "forked child"):
            team.barrier()
        sys.exit(0)
    assert os.wait()[1] == 0


def exit_in_flight() -> None:
    """Rank 0 exits with a long broadcast in flight, and rank 1 comes late for it."""
    team = prun.world()
    data = bytearray([7 if team.rank == 0 else 0]) * (8 << 20)
    if team.rank == 0:
        team.nonblocking.bcast(data)
        atexit.register(Path("exiting").touch)
    else:
        await_file("exiting")
        team.bcast(data)
        assert data.count(7) == len(data)


def exit_failing() -> None:
    """Rank 0 fails with a barrier in flight that rank 1 never enters."""
    team = prun.world()
    if team.rank == 0:
        team.nonblocking.barrier()
        sys.exit(5)
    signal.pause()


def exit_daemon() -> None:
    """Rank 0 exits while a daemon thread is in a barrier that rank 1 never enters."""
    team = prun.world()
    other = team.subset([0, 1])
    if team.rank == 1:
        with raises(prun.CollectiveError, "has left"):
            other.barrier()
        return

    def block() -> None:
        while True:
            with contextlib.suppress(RuntimeError):
                team.barrier()

    threading.Thread(target=block, daemon=True).start()
    with raises(RuntimeError, "only one thread at a time"):
        while True:
            time.sleep(0.01)
            with contextlib.suppress(ValueError):
                team.bcast(ints(1), root=9)


def exit_plain() -> None:
    team = prun.world()
    if team.rank == 1:
        with raises(prun.CollectiveError, "has left"):
            team.barrier()


def joined_through_files() -> None:
    me, calls = int(os.environ["PRUN_RANK"]), iter(range(99))
    with raises(ZeroDivisionError):
        prun.join(me, 2, lambda own: [own] * (1 // 0))
    with raises(ValueError, "bytes of every rank"):
        prun.join(me, 2, lambda own: [own])

    def allgather(own: bytes) -> list[bytes]:
        call = next(calls)
        Path(f"draft-{me}").write_bytes(own)
        Path(f"draft-{me}").rename(f"part-{call}-{me}")
        await_file(f"part-{call}-{1 - me}")
        return [Path(f"part-{call}-{rank}").read_bytes() for rank in (0, 1)]

    assert prun.join(me, 2, allgather).rank == me
    one_round(prun.world(), random.Random(3))


class DeviceArray:
    """Four int32 in the mock driver's memory, exported in DLPack's first form."""

    def __init__(self, driver: ctypes.CDLL, device_type: int) -> None:
        driver.mock_allocate.restype = driver.mock_view.restype = ctypes.c_void_p
        address = driver.mock_allocate(16)
        self.view = (ctypes.c_int32 * 4).from_address(driver.mock_view(ctypes.c_void_p(address)))
        self.shape = ctypes.c_int64(4)
        fields = (address, device_type, 0, 1, 0, 32, 1, ctypes.addressof(self.shape), 0, 0, 0, 0)
        self.tensor = ctypes.create_string_buffer(struct.pack("PiiiBBHPPQPP", *fields))

    def __dlpack__(self) -> object:
        make = ctypes.pythonapi.PyCapsule_New
        make.restype = ctypes.py_object
        return make(self.tensor, b"dltensor", None)


def device() -> None:
    team, driver = prun.world(), ctypes.CDLL(sys.argv[2])
    data = DeviceArray(driver, device_type=2)
    data.view[:] = [team.rank, 1, 2, 3]
    if os.environ.get("PRUN_COLL_GPU") == "0":
        with raises(BufferError, "PRUN_COLL_GPU is off"):
            team.allreduce(data)
    else:
        team.allreduce(data)
        assert list(data.view) == [1, 2, 4, 6]
    with raises(BufferError, "cannot reach"):
        team.allreduce(DeviceArray(driver, device_type=10))


def frameworks() -> None:
    import jax.numpy as jnp
    import numpy as np
    import torch

    team = prun.world()
    mine = team.rank + 1
    for code in "bhiqBHIQefdFD":
        data = np.arange(6).reshape(2, 3).astype(code) * mine
        team.allreduce(data)
        assert (data.ravel() == np.arange(6) * 3).all(), code
    for name in [
        "int8",
        "uint8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
    ]:
        storage = torch.arange(8).to(getattr(torch, name)) * mine
        team.allreduce(storage[2:].view(2, 1, 3))
        assert storage.tolist() == [0, mine, 6, 9, 12, 15, 18, 21], name
    weight = torch.nn.Parameter(torch.tensor(float(mine)))
    team.bcast(weight, root=1)
    assert weight.item() == 2
    team.allreduce(torch.empty(0, 3))
    flags = torch.tensor([True, team.rank == 0, False])
    team.allreduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]

    # Libraries may be mixed, and JAX's arrays are only ever read.
    output = torch.zeros(4, dtype=torch.bfloat16)
    team.allgather(jnp.full(2, mine, dtype=jnp.bfloat16), output)
    assert output.tolist() == [1, 1, 2, 2]
    output = np.zeros(2, np.float32)
    team.allreduce(jnp.full(2, mine, dtype=jnp.float32), output)
    assert output.tolist() == [3, 3]

    for value in ("i4", "i8", "f4", "f8"):
        pairs = np.array([(5 - mine, team.rank)], np.dtype([("O", value), ("i", "i4")], align=True))
        team.allreduce(pairs, op="minloc")
        assert pairs.tolist() == [(3, 1)], value
    names = np.array(["rank", str(team.rank)])
    team.bcast(names, root=1)
    assert names.tolist() == ["rank", "1"]

    class OnlyDLPack:
        def __init__(self, data: np.ndarray) -> None:
            self.__dlpack__ = data.__dlpack__

    data = np.ones(3)
    references = sys.getrefcount(data)
    team.allreduce(OnlyDLPack(data))
    assert data.tolist() == [2, 2, 2] and sys.getrefcount(data) == references
    data.flags.writeable = False
    tensor = torch.ones(3)
    watch = weakref.ref(tensor)
    team.allreduce(tensor)
    del tensor
    assert watch() is None

    for kind, words, refused in [
        (ValueError, "read-only", OnlyDLPack(data)),
        (ValueError, "read-only", jnp.ones(2)),
        (ValueError, "read-only", jnp.ones(2, dtype=jnp.bfloat16)),
        (ValueError, "not contiguous", np.ones((2, 3)).T),
        (ValueError, "not contiguous", torch.ones(2, 3).T),
        (ValueError, "not contiguous", torch.ones(1).expand(3)),
        (BufferError, "conjugate", torch.ones(2, dtype=torch.complex64).conj()),
        (BufferError, "layout", torch.ones(2).to_sparse()),
        (TypeError, "Python objects", np.zeros(1, [("a", "i4"), ("b", "O")])),
        (TypeError, "opaque", np.ones(2, ">f4")),
    ]:
        with raises(kind, words):
            team.allreduce(refused)


globals()[sys.argv[1]]()
os.write(1, b"ok\n")
