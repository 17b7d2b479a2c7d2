#!/bin/bash
# A few ranks with many threads each: fewer halos.  Submit with: sbatch threads.sbatch python solver.py
#SBATCH --nodes=2
# One rank for each NUMA domain keeps its memory near its cores.
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
# Some versions of srun do not inherit --cpus-per-task.
srun -K --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
