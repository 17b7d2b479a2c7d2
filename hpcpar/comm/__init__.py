"""Ranks and the messages between them.

Importing mpi4py's `MPI` starts MPI, so modules here reach it through `library.mpi()`, when first called.
"""
