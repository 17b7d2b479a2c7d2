"""Start a measurement in a process of its own, and time things within one."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hpcpar as hp

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "validation"))
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HPCPAR_THREADS": "1"}


def _answer(command: list[Any]) -> Any:
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    job = subprocess.run(
        list(map(str, command)), env=environment | ONE_THREAD, capture_output=True, text=True, timeout=1800
    )
    if job.returncode:
        sys.exit(f"{command} failed:\n{job.stderr}")
    return json.loads(job.stdout.splitlines()[-1])


def ours(ranks: int, function: Callable[..., Any], *args: Any) -> Any:
    """What `function(world, *args)` returns on so many ranks of one thread each."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    words = [__file__, function.__module__, function.__name__, json.dumps(args)]
    return _answer([mpiexec, "-n", ranks, sys.executable, *words])


def peer(script: str, *args: Any) -> Any:
    """What a script in peers/ prints, run in the peers' own environment."""
    return _answer([HERE.parent / ".venv-peers/bin/python", HERE / "peers" / script, *args])


def best(world: hp.World, works: dict[str, Callable[[], Any]], calls: int, rounds: int = 7) -> dict[str, float]:
    """The seconds a call of each work on the slowest rank: the best of several rounds, taken in turns."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            world.comm.Barrier()
            begun = time.perf_counter()
            for _ in range(calls):
                work()
            times[name].append(world.max(time.perf_counter() - begun) / calls)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def peak_megabytes(world: hp.World) -> float:
    """The most memory that any rank has held so far."""
    return world.max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


if __name__ == "__main__":
    world = hp.init("cpu")
    world.print(json.dumps(getattr(__import__(sys.argv[1]), sys.argv[2])(world, *json.loads(sys.argv[3]))))
