"""Uses Lightning and Accelerate on two nodes of one rank, and then fails under `@record`."""

import os
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from torch.distributed.elastic.multiprocessing.errors import record


class Model(lightning.LightningModule):
    """Its one weight falls by the mean of the ranks' samples."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.weight * batch.sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


def count_cores() -> int:
    folder = Path("/sys/devices/system/cpu")
    lists = (folder / f"cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0))
    return len({siblings.read_text() for siblings in lists})


def main() -> None:
    threads, cores = torch.get_num_threads(), count_cores()
    print("PyTorch:", "a thread for each core" if threads == cores else (threads, cores))

    model = Model()
    trainer = lightning.Trainer(num_nodes=2, devices=1, max_steps=1, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.tensor([1.0, 2.0])))
    place = f"{trainer.global_rank} of {trainer.world_size} on node {trainer.node_rank}"
    print(f"Lightning: {place}, weight {model.weight.item()}")

    accelerator = Accelerator(cpu=True)
    rank = accelerator.process_index
    total = accelerator.reduce(torch.tensor(rank + 1), "sum").item()
    print(f"Accelerate: {rank} of {accelerator.num_processes}, sum {total}")

    accelerator.wait_for_everyone()
    if rank == 1:
        raise ValueError("the last step")
    accelerator.wait_for_everyone()


record(main)()
