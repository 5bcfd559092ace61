#!/bin/bash
# One rank for each GPU:  sbatch gpu.sbatch ./app ARGUMENTS
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=10

# Each rank runs on the cores nearest its GPU, and sees only that GPU and the nearest network card.
exec prun --map-by gpu --gpus-per-rank 1 --nearest-nic "$@"
