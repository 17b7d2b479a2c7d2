#!/bin/bash
# Requeues itself until the run is done.  Submit with: sbatch requeue.sbatch hpcpar tsunami case.toml --out results
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=64
#SBATCH --time=01:00:00
# Leave time for a checkpoint. Without "B:", the signal goes to the ranks and not to this shell.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

most_requeues=20

srun -K --mpi="${SLURM_MPI_TYPE:-pmi2}" "$@"
status=$?

# 75 means that the run stopped behind a checkpoint. A failure would only repeat, so it is not requeued.
if [ "$status" -eq 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "$most_requeues" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
