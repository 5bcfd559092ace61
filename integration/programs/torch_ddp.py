"""Trains with DDP from a checkpoint, and compares the weights with those of one process.

The first run goes two steps beyond its checkpoint, and then communicates until it is ended.
"""

import os

import torch
import torch.distributed as dist

STEPS, SAVED, HELD, BATCH = 10, 4, 6, 12
CHECKPOINT = "checkpoint.pt"


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(*layers).double()


def train(model: torch.nn.Module, step: int, rank: int, size: int) -> None:
    """One step on this rank's part of a batch that is the same for any number of ranks."""
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(BATCH, 8, generator=generator, dtype=torch.float64)[rank::size]
    model.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    with torch.no_grad():
        for weights in model.parameters():
            weights -= 0.05 * weights.grad


def main() -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model, first = new_model(), 0
    if os.path.exists(CHECKPOINT):
        state, first = torch.load(CHECKPOINT)
        model.load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    if rank == 0:
        print(size, "ranks from step", first)
    for step in range(first, STEPS):
        if step == SAVED and rank == 0:
            torch.save((model.state_dict(), step), CHECKPOINT)
        if step == HELD and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if rank == 0:
                print("held")
            while True:
                dist.barrier()
        train(parallel, step, rank, size)
    alone = new_model()
    for step in range(STEPS):
        train(alone, step, 0, 1)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-12)
    dist.barrier()
    if rank == 0:
        print("right weights")
    dist.destroy_process_group()


main()
