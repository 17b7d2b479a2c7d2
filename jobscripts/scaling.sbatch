#!/bin/bash
# Measure weak and strong scaling on 1, 2, 4, ... of these nodes, and plot them into ./scaling.
# Activate hpcpar's environment, and submit from this folder with: sbatch --nodes=16 scaling.sbatch
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=64
#SBATCH --exclusive
#SBATCH --time=00:30:00

# Arguments go to scaling.py, such as --side 128 or --device gpu.
srun -K --mpi="${SLURM_MPI_TYPE:-pmi2}" python scaling.py --unit "$SLURM_NTASKS_PER_NODE" "$@"
