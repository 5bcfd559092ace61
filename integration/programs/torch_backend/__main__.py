"""A rank of the tests of the PyTorch backend. Each argument names a module here, to be run.

Nothing here imports prun, so the backend must come through PyTorch's entry points.
"""

import importlib
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

# Under srun, a script says itself where the rank stands.
for ours, slurms in [("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_NTASKS")]:
    os.environ.setdefault(ours, os.environ.get(slurms, ""))
torch.set_num_threads(1)
dist.init_process_group("prun", timeout=timedelta(minutes=4))
gloo = dist.new_group(backend="gloo")
for name in sys.argv[1:]:
    importlib.import_module(name).run(gloo)
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"{name} ok", flush=True)
dist.destroy_process_group()
