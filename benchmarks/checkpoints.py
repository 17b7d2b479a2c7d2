"""What `hp.Run` costs."""

import math
import subprocess
import tempfile
import time
from pathlib import Path

from harness import HERE, Rows, noise, ours, peak_megabytes

import hpcpar as hp


def time_writes(world: hp.World, folder: str) -> dict[str, float]:
    """Checkpoints behind the loop; then blocking ones and dd in turns, each into an emptied folder."""
    u = noise(hp.Grid(world, (512, 512, 512)), float)
    hp.Run(world, f"{folder}/small", state={"u": hp.Grid(world, (9, 9, 9)).field()}).finish()  # compiles
    before, run, marks = peak_megabytes(world), hp.Run(world, folder, state={"u": u}), []
    for step in run.steps(checkpoint_every=1):
        marks.append(time.perf_counter())
        if step == 3:
            break
        while step and not Path(f"{folder}/checkpoints/step-{step:010d}.h5").exists():
            time.sleep(0.5)  # a step that outlasts the write
        time.sleep(0.5)
        marks.append(time.perf_counter())
    first, *later = (world.max(after - before) for before, after in zip(marks[1::2], marks[2::2], strict=True))
    found = {"first": first, "stall": min(later), "growth": peak_megabytes(world) - before}
    dd = ["dd", "if=/dev/zero", f"of={folder}/checkpoints/dd.h5", "bs=8M", "count=128", "conv=fsync", "status=none"]
    for name, work in [("blocking", run.checkpoint), ("dd", lambda: world.rank or subprocess.run(dd, check=True))] * 4:
        for path in Path(folder).glob("checkpoints/*.h5") if world.rank == 0 else ():
            path.unlink()
        world.comm.Barrier()
        begun = time.perf_counter()
        work()
        found[name] = min(found.get(name, math.inf), world.max(time.perf_counter() - begun))
    return found


def writes() -> Rows:
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory(dir=HERE.parent) as folder:
            found = ours(ranks, time_writes, folder)
        stall, blocking, growth, dd = (found[key] for key in ("stall", "blocking", "growth", "dd"))
        work = f"checkpoint of 1 GiB, {ranks} rank{'s' * (ranks > 1)}"
        yield f"{work}, blocking", f"{blocking:.2f} s", f"dd with fsync: {dd:.2f} s", f"{dd / blocking:.0%} of its rate"
        yield (
            f"{work}, the loop's stall",
            f"{stall:.2f} s (first: {found['first']:.2f})",
            "the blocking write",
            f"{stall / blocking:.2f}x its time",
        )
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
