#!/bin/bash
# Each rank's node and cores by hand:  sbatch rankfile.sbatch ./app ARGUMENTS
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10

# +n0 is the allocation's first node. Slots count the cores that the job has there.
ranks=$(mktemp)
trap 'rm -f "$ranks"' EXIT
cat >"$ranks" <<END
rank 0=+n1 slot=0-1
rank 1=+n0 slot=1
rank 2=+n0 slot=0
END
prun --rankfile "$ranks" --report-bindings "$@"
