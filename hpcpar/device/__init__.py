"""Arrays and compiled kernels on the CPU or a GPU. Nothing here knows of MPI."""
