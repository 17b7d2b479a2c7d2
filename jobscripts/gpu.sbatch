#!/bin/bash
# One rank for each GPU.  Submit with: sbatch gpu.sbatch hpcpar tsunami case.toml --out results --device gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
# Not --gpus-per-task, which hides a node's GPUs from one another and so breaks direct copies between them.
# Each rank picks its own GPU.
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120

# With Cray's MPICH, load its GPU transport and export MPICH_GPU_SUPPORT_ENABLED=1.
srun -K --mpi="${SLURM_MPI_TYPE:-pmi2}" "$@"
