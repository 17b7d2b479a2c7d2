"""Start-up."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Rows, answer, ours

import hpcpar as hp


def write_inputs(world: hp.World, folder: str) -> dict[str, str]:
    import small_inputs

    small_inputs.write(world, Path(folder))
    return small_inputs.COMMANDS


def _seconds(words: list[str], folder: str) -> float:
    """Until the first line of output, which follows the last step of these cases."""
    begun, program = time.perf_counter(), Path(sys.executable).with_name("hpcpar")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([program, *words, "--out", "out", "--overwrite"], cwd=folder, text=True, **pipes) as job:
        first, seconds = job.stdout.readline(), time.perf_counter() - begun
        rest = job.stdout.read()
    if job.returncode or "warning" in first:
        sys.exit(first + rest)
    return seconds


def start_up() -> Rows:
    code = "import time; begun = time.perf_counter(); import {}; print(time.perf_counter() - begun)"
    mine, numpy = (min(answer([sys.executable, "-c", code.format(n)]) for _ in range(5)) for n in ("hpcpar", "numpy"))
    yield "`import hpcpar`", f"{mine:.3f} s", f"`import numpy`: {numpy:.3f} s", f"{mine / numpy:.2f}x its time"
    with tempfile.TemporaryDirectory() as folder:
        commands = ours(1, write_inputs, folder)
        times = {name: min(_seconds(words.split(), folder) for _ in range(3)) for name, words in commands.items()}
    slowest = max(times, key=times.get)
    others = ", ".join(f"`{name}` {seconds:.1f}" for name, seconds in times.items() if name != slowest)
    yield "a later run of a tiny case, through its steps", f"`{slowest}`: {times[slowest]:.1f} s", others, ""


BENCHMARKS = {"start-up": start_up}
