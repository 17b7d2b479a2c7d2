"""The time loop: checkpoints, resuming, stopping and profiling."""
