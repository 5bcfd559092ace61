"""torch_speed.py BACKEND CASE...: times torch.distributed, and prints a JSON object from rank 0.

A case is `allreduce`, which gives microseconds for each size, `decode`, which gives tokens a
second, or `ddp`, which gives milliseconds a step, also with no communication. Every case checks
its result.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

SIZES = [1 << 10, 1 << 20, 16 << 20]
WIDTH, HEADS, LAYERS, WORDS, TOKENS = 256, 8, 4, 1024, 32


def seconds_for(step: Callable[[], object], budget: float) -> float:
    """The median over seven batches of the slower rank's mean, in about `budget` seconds."""

    def batch(count: int) -> float:
        dist.barrier()
        begun = time.perf_counter()
        for _ in range(count):
            step()
        mean = torch.tensor((time.perf_counter() - begun) / count)
        dist.all_reduce(mean, dist.ReduceOp.MAX)
        return float(mean)

    step()
    count = max(1, int(budget / 7 / batch(2)))
    return statistics.median(batch(count) for _ in range(7))


def allreduce() -> dict[str, float]:
    times = {}
    for size in SIZES:
        tensor = torch.zeros(size // 4)
        times[str(size)] = seconds_for(lambda it=tensor: dist.all_reduce(it), 0.3) * 1e6
        dist.all_reduce(tensor.fill_(1))
        assert tensor.eq(dist.get_world_size()).all()
    return times


class Layer(nn.Module):
    """One rank's share of a transformer's layer, split as in Megatron-LM and vLLM."""

    def __init__(self) -> None:
        super().__init__()
        share, self.heads = WIDTH // dist.get_world_size(), HEADS // dist.get_world_size()
        self.project, self.mix = nn.Linear(WIDTH, 3 * share), nn.Linear(share, WIDTH)
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * share), nn.Linear(4 * share, WIDTH)
        self.cache = torch.zeros(2, 1, self.heads, TOKENS, WIDTH // HEADS)

    def forward(self, state: Tensor, place: int) -> Tensor:
        projected = self.project(functional.layer_norm(state, (WIDTH,))).view(3, 1, self.heads, -1)
        self.cache[:, :, :, place] = projected[1:]
        keys, values = self.cache[:, :, :, : place + 1]
        attended = functional.scaled_dot_product_attention(projected[0, :, :, None], keys, values)
        mixed = self.mix(attended.view(1, -1))
        dist.all_reduce(mixed)
        state = state + mixed
        fed = self.narrow(functional.gelu(self.widen(functional.layer_norm(state, (WIDTH,)))))
        dist.all_reduce(fed)
        return state + fed


@torch.inference_mode()
def decode() -> dict[str, float]:
    torch.manual_seed(0)
    embedding = nn.Embedding(WORDS, WIDTH)
    torch.manual_seed(1 + dist.get_rank())
    layers = [Layer() for _ in range(LAYERS)]

    def generate() -> Tensor:
        token = torch.zeros(1, dtype=torch.int64)
        for place in range(TOKENS):
            state = embedding(token)
            for layer in layers:
                state = layer(state, place)
            token = functional.linear(state, embedding.weight).argmin(1)
        return state

    rate = TOKENS / seconds_for(generate, 0.5)
    check_alike(generate())
    return {"decode": rate}


def ddp() -> dict[str, float]:
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(2)))
    model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.full((1, 512), 1.0 + dist.get_rank())

    def step() -> None:
        optimizer.zero_grad()
        model(data).square().mean().backward()
        optimizer.step()

    # DDP rebuilds its buckets in the second step.
    step()
    milliseconds = seconds_for(step, 0.7) * 1e3
    check_alike(layers[0].weight.detach())
    with model.no_sync():
        return {"ddp": milliseconds, "alone": seconds_for(step, 0.2) * 1e3}


def check_alike(tensor: Tensor) -> None:
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert tensor.isfinite().all() and tensor.equal(first), "the ranks' results differ"


torch.set_num_threads(1)
dist.init_process_group(sys.argv[1])
cases = {"allreduce": allreduce, "decode": decode, "ddp": ddp}
results = {name: figure for case in sys.argv[2:] for name, figure in cases[case]().items()}
if dist.get_rank() == 0:
    print(f"\n{json.dumps(results)}", flush=True)
dist.destroy_process_group()
