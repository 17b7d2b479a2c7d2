#!/bin/bash
# One rank on each core.  Submit with: sbatch cpu.sbatch hpcpar tsunami case.toml --out results
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=64
#SBATCH --time=01:00:00
# Two minutes before the limit the ranks are told to stop. Submit the same command again to go on.
#SBATCH --signal=USR1@120

# -K ends the step when any rank fails. `hpcpar doctor` names the --mpi that suits your library.
srun -K --mpi="${SLURM_MPI_TYPE:-pmi2}" "$@"
