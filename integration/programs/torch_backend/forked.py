"""Groups that fail, that meet in a used store, or that have a second device. No launcher helps.

`forked.py SCENE...` imports PyTorch once, and forks the ranks of each scene.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.synchronize import Barrier
from pathlib import Path
from unittest.mock import Mock

import prun.torch  # noqa: F401
import torch
import torch.distributed as dist
from behaviour import LONG, raises

FORK = multiprocessing.get_context("fork")
PATIENT, HASTY = timedelta(minutes=10), timedelta(milliseconds=300)
Failure = dist.DistBackendError


class Rank:
    def __init__(self, number: int, size: int, folder: str, barrier: Barrier) -> None:
        self.number, self.size, self.folder, self.meet = number, size, folder, barrier.wait
        self.is_last = number == size - 1
        self.store = dist.FileStore(f"{folder}/store")

    def join(self, backend: str = "prun", timeout: timedelta = PATIENT) -> dist.ProcessGroup:
        dist.init_process_group(backend, None, timeout, self.size, self.number, self.store)
        return dist.group.WORLD

    def check_sum(self, group: dist.ProcessGroup | None = None) -> None:
        tensor = torch.ones(1)
        dist.all_reduce(tensor, group=group)
        assert tensor.item() == dist.get_world_size(group)


def a_death_fails_every_kind_of_wait(rank: Rank) -> None:
    rank.join()
    groups = [dist.new_group() for _ in range(3)]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(2, 2), None, None, 0, True, True, groups[2]
    )
    if rank.is_last:
        rank.meet()
        os.kill(os.getpid(), signal.SIGKILL)
    future = dist.all_reduce(torch.ones(LONG), group=groups[0], async_op=True).get_future()
    message = dist.irecv(torch.ones(1), 2, groups[1])
    rank.meet()
    raises(Failure, "allreduce failed: rank 2 on", dist.all_reduce, torch.ones(1))
    raises(Failure, "rank 2 on", dist.barrier)
    raises(RuntimeError, "allreduce failed: rank 2 on", future.wait)
    raises(Failure, "recv from rank 2 failed: rank 2 on", message.wait)
    raises(RuntimeError, "allreduce failed: rank 2 on", model(torch.ones(2)).sum().backward)
    rank.check_sum(dist.new_group([0, 1]))
    dist.destroy_process_group()


def an_absent_rank_is_named_at_the_timeout(rank: Rank) -> None:
    rank.join()
    groups = [dist.new_group() for _ in range(3)]
    for group in groups[:2]:
        group.set_timeout(HASTY)
    if not rank.is_last:
        late = "no progress for 300ms (the group's timeout)"
        raises(Failure, late, dist.all_reduce, torch.ones(LONG), dist.ReduceOp.SUM, groups[0])
        raises(Failure, "not arrived", dist.barrier, groups[0])
        raises(Failure, "timeout of 300ms", dist.recv, torch.ones(1), 2, groups[1])
        raises(Failure, "timeout of 300ms", dist.send, torch.ones(LONG), 2, groups[1])
        raises(Failure, "2 failed to pass", dist.monitored_barrier, groups[2], HASTY, True)
        raises(dist.DistStoreError, "did not join", dist.new_group, None, HASTY)
    rank.meet()
    rank.check_sum()
    dist.destroy_process_group()


def an_abort_or_a_signal_ends_a_wait(rank: Rank) -> None:
    group = rank.join()
    # Nobody may still be joining when the group is aborted.
    rank.meet()
    if rank.number == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        work = dist.all_reduce(torch.ones(LONG), async_op=True)

        def interrupted() -> None:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            work.wait()

        raises(KeyboardInterrupt, "", interrupted)
        threading.Timer(0.05, group.abort).start()
        raises(Failure, "destroyed", work.wait)
        raises(Failure, "destroyed", dist.barrier)
    rank.meet()
    if rank.number > 0:
        raises(Failure, "rank 0 on", dist.all_reduce, torch.ones(LONG))


def calls_that_differ_are_explained_when_debugging(rank: Rank) -> None:
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    rank.join()
    raises(
        Failure, "rank 2 called allreduce of 2 F32", dist.all_reduce, torch.ones(1 + rank.is_last)
    )


def a_child_cannot_use_the_group(rank: Rank) -> None:
    rank.join()
    child = FORK.Process(target=raises, args=(Failure, "a forked process", dist.barrier))
    child.start()
    child.join()
    assert child.exitcode == 0
    rank.check_sum()


def a_store_serves_again_and_leaving_loses_nothing(rank: Rank) -> None:
    for first in (0, 2, 1):
        if rank.number == first:
            rank.meet()
        # The store holds what the last round has left, and the ranks come in another order.
        joining = threading.Thread(target=rank.join)
        joining.start()
        if rank.number != first:
            rank.meet()
        joining.join()
        tensor = torch.ones(LONG)
        dist.all_reduce(tensor, async_op=True)
        dist.destroy_process_group()
        assert tensor.eq(rank.size).all()


def a_rank_without_the_key_is_refused(rank: Rank) -> None:
    os.environ["XDG_CONFIG_HOME"] = f"{rank.folder}/{'other' if rank.is_last else 'ours'}"
    raises(Failure, "rank 2 cannot join the prun group, for lack of a key", rank.join)
    key = Path(os.environ["XDG_CONFIG_HOME"], "prun/torch.key")
    assert key.stat().st_mode & 0o777 == 0o600
    rank.meet()
    # An address holds the name of its host, in the clear.
    left, host = Path(rank.folder, "store").read_bytes(), os.uname().nodename.encode()
    assert len(host) < 5 or (host not in left and host.hex().encode() not in left)
    key.chmod(0o644)
    raises(ValueError, "nobody else may read", rank.join)
    os.environ["PRUN_TORCH_KEY"] = "short".ljust(20)
    raises(ValueError, "at least 16 characters", rank.join)
    os.environ["PRUN_TORCH_KEY"] = "what all three have been told"
    # Each failed try has used up a group's name, on all ranks alike.
    rank.join()
    rank.check_sum()


def a_home_that_cannot_be_written_is_done_without(rank: Rank) -> None:
    """The last rank has no home at all, as in a container with a user id of its own."""
    os.environ["XDG_CONFIG_HOME"] = "~/.config" if rank.is_last else "/dev/null"
    tempfile.tempdir = rank.folder
    rank.join()
    rank.check_sum()
    assert Path(rank.folder, f"prun-torch-{os.geteuid()}.key").exists()


def a_job_of_pruns_needs_no_key_file(rank: Rank) -> None:
    os.environ |= {"XDG_CONFIG_HOME": rank.folder, "PMIX_NAMESPACE": f"prun-{'5a' * 16}@1"}
    key = Path(rank.folder, "prun/torch.key")
    key.parent.mkdir(exist_ok=True)
    key.touch(0o644)
    rank.join()
    rank.check_sum()


def other_releases_of_pytorch_get_a_clear_word(rank: Rank) -> None:
    """They are imitated, by taking away what the backend relies on."""
    options = torch._C._distributed_c10d.AllreduceOptions
    field = vars(options)["asyncOp"]
    del options.asyncOp
    raises(RuntimeError, "too old for the prun backend", rank.join)
    options.asyncOp = field
    sys.modules["torch._dynamo"] = torch._dynamo = Mock(spec=["trace_rules"])
    with warnings.catch_warnings(record=True) as said:
        rank.join()
    assert any("torch.compile may refuse" in str(each.message) for each in said)
    rank.check_sum()


def a_silent_network_ends_at_the_timeout(rank: Rank) -> None:
    group = rank.join()
    dist.all_reduce(torch.ones(LONG))
    rank.meet()
    if rank.is_last:
        drop = "table inet cut { chain in { type filter hook input priority 0; policy drop; }; }"
        subprocess.run(["nft", drop], check=True)
    rank.meet()
    group.set_timeout(HASTY)
    raises(Failure, "not arrived", dist.all_reduce, torch.ones(LONG))
    dist.destroy_process_group()


def other_backends_are_left_alone(rank: Rank) -> None:
    assert dist.is_backend_available("prun")
    assert rank.join("cpu:gloo").name() == "gloo"
    rank.check_sum(dist.new_group(backend="prun"))
    dist.destroy_process_group()


def gloo_stands_in_for_nccl(rank: Rank) -> None:
    """Without a GPU no tensor can be on "cuda", so its backend is called directly."""
    cuda = torch.device("cuda")
    for backend in ("cpu:prun,cuda:gloo", "cuda:gloo,cpu:prun"):
        rank.store = dist.FileStore(f"{rank.folder}/{backend}")
        world = rank.join(backend)
        assert dist.get_backend_config() == backend
        half = [0, 1] if rank.number < 2 else [2]
        whole = dist.new_group()
        for group in (world, whole, whole.split_group(half, PATIENT, group_name=str(half))):
            assert {device.type for device in group._device_types} == {"cpu", "cuda"}
            assert isinstance(group._get_backend(cuda), dist.ProcessGroupGloo)
            assert group.name() == "prun"
            tensor = torch.ones(1)
            group._get_backend(cuda).allreduce(tensor).wait()
            group.allreduce(tensor).wait()
            assert tensor.item() == group.size() ** 2
        dist.destroy_process_group()
    # PyTorch connects Gloo first and drops it at the refusal, which would cut off a slower peer
    # that is still connecting. So each rank is refused in a world of its own.
    alone = ("cpu:gloo,cuda:prun", None, PATIENT, 1, 0, dist.HashStore())
    raises(ValueError, "for CPU tensors only", dist.init_process_group, *alone)


def a_second_device_has_its_own_backend(rank: Rank) -> None:
    """The device is made up, and its backend is PyTorch's fake one, set to refuse all calls."""
    fake = torch._C._distributed_c10d.FakeProcessGroup
    options = fake.Options()
    options.error_on_collective = True
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("toy")
    dist.Backend.register_backend(
        "refusing",
        lambda _, rank, size, __: fake._create_internal(rank, size, options),
        devices=["toy"],
    )
    group = rank.join("cpu:prun,toy:refusing")
    toy = torch._C._acc.create_empty_tensor((3,), torch.float32)
    for call in [
        lambda: dist.all_reduce(toy),
        lambda: dist.broadcast(toy, 0),
        lambda: dist.reduce(toy, 0),
        lambda: dist.all_gather([toy] * 3, toy),
        lambda: dist.all_gather_into_tensor(toy, toy),
        lambda: dist.reduce_scatter_tensor(toy, toy),
        lambda: dist.all_to_all_single(toy, toy),
        lambda: torch.ops._c10d_functional.all_reduce_(toy, "sum", group.group_name),
    ]:
        raises(RuntimeError, "FakeProcessGroup", call)
    # The fake backend completes messages at once, though nobody sends.
    dist.irecv(toy, (rank.number + 1) % 3).wait()
    rank.check_sum()
    dist.barrier()


def play(scene: Callable[[Rank], None], size: int = 3) -> None:
    with tempfile.TemporaryDirectory() as folder:
        barrier = FORK.Barrier(size, timeout=200)
        has_death = scene is a_death_fails_every_kind_of_wait

        def main(number: int) -> None:
            try:
                scene(Rank(number, size, folder, barrier))
                # A forked rank exits without leaving, which a slower peer would take for a death.
                if not has_death:
                    barrier.wait()
            except BaseException:
                # An orderly exit would wait for threads that may be waiting for peers.
                traceback.print_exc()
                os._exit(1)

        ranks = [FORK.Process(target=main, args=(number,)) for number in range(size)]
        for rank in ranks:
            rank.start()
        expected = [0] * (size - 1) + [-signal.SIGKILL if has_death else 0]
        running = {rank.sentinel: number for number, rank in enumerate(ranks)}
        try:
            while running:
                number = running.pop(wait(list(running))[0])
                ranks[number].join()
                code = ranks[number].exitcode
                assert code == expected[number], f"{scene.__name__}: rank {number} gave {code}"
        finally:
            # The peers of a failed rank may be in a call that waits for minutes.
            for rank in ranks:
                rank.kill()
                rank.join()


SCENES = {
    "faults": [
        a_death_fails_every_kind_of_wait,
        an_absent_rank_is_named_at_the_timeout,
        an_abort_or_a_signal_ends_a_wait,
        calls_that_differ_are_explained_when_debugging,
        a_child_cannot_use_the_group,
    ],
    "joining": [
        other_backends_are_left_alone,
        a_store_serves_again_and_leaving_loses_nothing,
        a_rank_without_the_key_is_refused,
        a_home_that_cannot_be_written_is_done_without,
        a_job_of_pruns_needs_no_key_file,
        other_releases_of_pytorch_get_a_clear_word,
    ],
    "cut": [a_silent_network_ends_at_the_timeout],
    "devices": [gloo_stands_in_for_nccl, a_second_device_has_its_own_backend],
}

torch.set_num_threads(1)
for name in sys.argv[1:]:
    if name == "cut":
        # It ruins the network, so it gets one of its own, and comes last.
        os.unshare(os.CLONE_NEWNET)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # TCP is the way of ranks on different hosts.
    for lanes in {"faults": ["all", "tcp"], "cut": ["tcp"]}.get(name, ["all"]):
        os.environ["PRUN_TLS"] = lanes
        for scene in SCENES[name]:
            play(scene)
    print(f"{name} ok", flush=True)
