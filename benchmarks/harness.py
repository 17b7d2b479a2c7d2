"""Start a measurement in a process of its own, and time things within one."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import hpcpar as hp

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "validation"))
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HPCPAR_THREADS": "1"}
_UNSET = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"


Rows = Iterator[tuple[str, ...]]
"""The work, our figure, what stands beside it, the ratio; and for a kernel, its share of the machine's limit."""


def noise(grid: hp.Grid, dtype: type) -> hp.Field:
    """Random values from 1 to 2."""
    field, rng = grid.field(dtype), np.random.default_rng(grid.world.rank)
    for plane in field.data:
        plane[...] = grid.world.xp.asarray(1 + rng.random(plane.shape))
    return field


def output(command: list[Any], timeout: float = 1800) -> str:
    """What a command prints, on one thread."""
    environment = {k: v for k, v in os.environ.items() if k not in _UNSET}
    job = subprocess.run(
        list(map(str, command)), env=environment | ONE_THREAD, capture_output=True, text=True, timeout=timeout
    )
    if job.returncode:
        sys.exit(f"{command} failed:\n{job.stderr}")
    return job.stdout


def answer(command: list[Any], timeout: float = 1800) -> Any:
    """The JSON on the last line that a command prints."""
    return json.loads(output(command, timeout).splitlines()[-1])


def command(ranks: int, *words: Any) -> None:
    """Run `hpcpar` with these `words` on so many ranks."""
    programs = Path(sys.executable).parent
    output([programs / "mpiexec", "-n", ranks, programs / "hpcpar", *words, "--device", "cpu"])


def ours(ranks: int, function: Callable[..., Any], *args: Any, before: Sequence[str] = ()) -> Any:
    """What `function(world, *args)` returns on so many ranks of one thread each. `before` goes before mpiexec."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    words = [__file__, function.__module__, function.__name__, json.dumps(args)]
    return answer([*before, mpiexec, "-n", ranks, sys.executable, *words])


def peer(script: str, *args: Any) -> Any:
    """What a script in peers/ prints, run in the peers' own environment."""
    return answer([HERE.parent / ".venv-peers/bin/python", HERE / "peers" / script, *args])


def conda_peer(script: str, *args: Any, ranks: int = 1) -> Any:
    """The same in the environment from conda-forge, on so many ranks of its own MPI."""
    programs = HERE.parent / ".venv-conda-peers/bin"
    return answer([programs / "mpiexec", "-n", ranks, programs / "python", HERE / "peers" / script, *args])


def best(world: hp.World, works: dict[str, Callable[[], Any]], calls: int, rounds: int = 7) -> dict[str, float]:
    """The seconds a call of each work on the slowest rank: the best of several rounds, taken in turns."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            world.comm.Barrier()
            begun = time.perf_counter()
            for _ in range(calls):
                work()
            world._backend.synchronize()
            times[name].append(world.max(time.perf_counter() - begun) / calls)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def peak_megabytes(world: hp.World) -> float:
    """The most memory that any rank has held so far."""
    return world.max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


if __name__ == "__main__":
    world = hp.init(*sys.argv[4:] or ["cpu"])
    world.print(json.dumps(getattr(__import__(sys.argv[1]), sys.argv[2])(world, *json.loads(sys.argv[3]))))
