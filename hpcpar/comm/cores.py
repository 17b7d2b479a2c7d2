"""How many threads a rank may use."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction

from hpcpar.comm.library import number_from


def allowed() -> frozenset[int]:
    """The cores that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def fair_share(mine: frozenset[int], node: Sequence[frozenset[int]], environment: Mapping[str, str]) -> int:
    """The thread count that the user set, or else this rank's cores, each divided among the ranks that share it."""
    if asked := number_from(environment, ("HPCPAR_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS")):
        return asked
    users = Counter(core for cores in node for core in cores)
    share = max(1, int(sum(Fraction(1, users[core]) for core in mine)))
    return min(share, number_from(environment, ("SLURM_CPUS_PER_TASK",)) or share)
