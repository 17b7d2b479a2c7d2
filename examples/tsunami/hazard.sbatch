#!/bin/bash
# The ensemble of hazard.toml, one member to a rank. After the time limit, submit it again: finished members are kept.
#SBATCH --ntasks=20
#SBATCH --time=00:30:00
#SBATCH --signal=USR1@60

srun -K --mpi="${SLURM_MPI_TYPE:-pmi2}" hpcpar tsunami hazard.toml --out hazard
