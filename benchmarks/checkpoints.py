"""What `hp.Run` costs."""

import subprocess
import tempfile
import time

from harness import HERE, ours, peak_megabytes
from layer import Rows, noise

import hpcpar as hp


def time_writes(world: hp.World, folder: str) -> dict[str, float]:
    """One checkpoint behind the loop, with the first stall, and then a blocking one."""
    u = noise(hp.Grid(world, (512, 512, 512)), float)
    before, run, marks = peak_megabytes(world), hp.Run(world, folder, state={"u": u}, overwrite=True), []
    for step in run.steps(checkpoint_every=1):
        marks.append(time.perf_counter())
        if step == 1:
            break
    begun = time.perf_counter()
    run.finish()
    blocking = time.perf_counter() - begun
    return {"stall": world.max(marks[1] - marks[0]), "blocking": blocking, "growth": peak_megabytes(world) - before}


def _dd(folder: str) -> float:
    begun = time.perf_counter()
    command = ["dd", "if=/dev/zero", f"of={folder}/dd", "bs=8M", "count=128", "conv=fsync", "status=none"]
    subprocess.run(command, check=True)
    return time.perf_counter() - begun


def writes() -> Rows:
    for ranks in (1, 2):
        runs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory(dir=HERE.parent) as folder:
                runs.append(ours(ranks, time_writes, folder) | {"dd": _dd(folder)})
        stall, blocking, growth, dd = (min(run[key] for run in runs) for key in ("stall", "blocking", "growth", "dd"))
        work = f"checkpoint of 1 GiB, {ranks} rank{'s' * (ranks > 1)}"
        yield f"{work}, blocking", f"{blocking:.2f} s", f"dd with fsync: {dd:.2f} s", f"{dd / blocking:.0%} of its rate"
        yield f"{work}, the loop's stall", f"{stall:.2f} s", "the blocking write", f"{stall / blocking:.2f}x its time"
        yield (
            f"{work}, memory a rank",
            f"+{growth:.0f} MB",
            f"its state: {1024 // ranks} MB",
            f"{growth * ranks / 1024:.2f}x",
        )


def time_checks(world: hp.World, folder: str) -> float:
    run = hp.Run(world, folder, state={}, max_wall="1h")
    begun = time.perf_counter()
    for step in run.steps(checkpoint_every="1h"):
        if step == 100_000:
            break
    return (time.perf_counter() - begun) / 100_000


def checks() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        seconds = ours(2, time_checks, folder)
    yield "Run's checks between steps, 2 ranks", f"{seconds * 1e6:.1f} us", "a step of 1 ms", f"{seconds * 1e3:.2%}"


BENCHMARKS = {"writes": writes, "checks": checks}
