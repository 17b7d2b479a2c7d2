"""The solvers, one to a folder. Each uses only the public names of the library."""
