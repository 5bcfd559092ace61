"""Imports the backend before PyTorch, and has rank 0 exit with calls in flight."""

import prun.torch  # noqa: F401

# isort: split
import torch
import torch.distributed as dist

dist.init_process_group("prun")
tensor = torch.ones(1 << 20)
if dist.get_rank() == 0:
    dist.irecv(torch.ones(1), 1).get_future()
    dist.all_reduce(tensor, async_op=True).get_future()
else:
    assert dist.all_reduce(tensor) is None and tensor.eq(2).all()
    print("careless ok")
