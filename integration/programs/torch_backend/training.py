"""DDP, FSDP, tensor parallelism and a compiled function must compute what they do on Gloo."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

Group = dist.ProcessGroup


def network(sparse: bool = False) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [nn.Embedding(40, 12, sparse=sparse), nn.Linear(12, 48), nn.Tanh(), nn.Linear(48, 12)]
    return nn.Sequential(*layers)


def train(model: nn.Module, seed: int) -> list[Tensor]:
    """The outputs of some steps. With a `seed` for each rank, they depend on all ranks' data."""
    data, outputs = torch.Generator().manual_seed(seed), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(5):
        output = model(torch.randint(40, (6,), generator=data))
        (output - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach() + 0)
    return outputs


def ddp(group: Group, sparse: bool = False, **options: object) -> list[Tensor]:
    model = DistributedDataParallel(network(sparse), process_group=group, **options)
    return train(model, group.rank()) + [it.detach() for it in model.parameters()]


def ddp_with_half_precision_hook(group: Group) -> list[Tensor]:
    model = DistributedDataParallel(network(), process_group=group, bucket_cap_mb=0.001)
    model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    return [it.half() for it in train(model, group.rank())]


def ddp_with_a_hook_whose_callbacks_wait(group: Group) -> list[Tensor]:
    model = DistributedDataParallel(network(), process_group=group)
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, group.rank())


def fsdp(group: Group) -> list[Tensor]:
    model, mesh = network(), DeviceMesh.from_group(group, "cpu")
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh)
    return train(model, group.rank()) + [it.full_tensor().detach() for it in model.parameters()]


def first_fsdp(group: Group) -> list[Tensor]:
    model = FullyShardedDataParallel(network(), group, device_id=torch.device("cpu"))
    return train(model, group.rank())


def tensor_parallel(group: Group) -> list[Tensor]:
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    outputs = train(parallelize_module(network(), DeviceMesh.from_group(group, "cpu"), plan), 0)
    torch.testing.assert_close(outputs, train(network(), 0))
    return outputs


def redistribution(group: Group) -> list[Tensor]:
    backend = dist.get_backend(group)
    names, shape = ("outer", "inner"), (1, group.size())
    chosen = dict.fromkeys(names, backend)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names, backend_override=chosen)
    assert dist.get_backend(mesh.get_group("inner")) == backend
    tensor: DTensor = distribute_tensor(torch.arange(35.0).view(7, 5), mesh, [Shard(1), Shard(0)])
    moved = (tensor.t() @ tensor).redistribute(mesh, [Replicate(), Shard(1)])
    return [moved.to_local() + 0, moved.full_tensor()]


def compiled(group: Group) -> list[Tensor]:
    def step(tensor: Tensor) -> Tensor:
        tensor = tensor * (dist.get_rank(group) + 1)
        dist.all_reduce(tensor, group=group)
        return tensor + group.size()

    def step_that_breaks_the_graph(tensor: Tensor) -> Tensor:
        tensor = tensor + 1
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        return tensor * 2

    torch.compiler.reset()
    whole = torch.compile(step, backend="eager", fullgraph=True)(torch.arange(4.0))
    return [whole, torch.compile(step_that_breaks_the_graph, backend="eager")(whole)]


CASES: list[Callable[[Group], list[Tensor]]] = [
    functools.partial(ddp, bucket_cap_mb=0.001, gradient_as_bucket_view=True),
    functools.partial(ddp, find_unused_parameters=True),
    functools.partial(ddp, sparse=True),
    ddp_with_half_precision_hook,
    ddp_with_a_hook_whose_callbacks_wait,
    fsdp,
    first_fsdp,
    tensor_parallel,
    redistribution,
    compiled,
]


def run(gloo: Group) -> None:
    for case in CASES:
        ours, theirs = case(dist.group.WORLD), case(gloo)
        # Of more than two ranks, Gloo rounds half precision after each.
        loosely = {"rtol": 0.01, "atol": 0.01} if ours[0].dtype == torch.half else {}
        torch.testing.assert_close(ours, theirs, **loosely, msg=f"{case}: {{}}".format)
