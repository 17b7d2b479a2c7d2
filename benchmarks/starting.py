"""Start-up."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from harness import Rows, answer, command, ours

import hpcpar as hp


def write_inputs(world: hp.World, folder: str) -> dict[str, str]:
    import small_inputs

    small_inputs.write(world, Path(folder))
    return small_inputs.COMMANDS


def _seconds(words: str, folder: str) -> float:
    """From launch to exit."""
    begun = time.perf_counter()
    with contextlib.chdir(folder):
        command(1, *words.split(), "--out", "out", "--overwrite")
    return time.perf_counter() - begun


def start_up() -> Rows:
    code = "import time; begun = time.perf_counter(); import {}; print(time.perf_counter() - begun)"
    mine, numpy = (min(answer([sys.executable, "-c", code.format(n)]) for _ in range(5)) for n in ("hpcpar", "numpy"))
    yield "`import hpcpar`", f"{mine:.3f} s", f"`import numpy`: {numpy:.3f} s", f"{mine / numpy:.2f}x its time"
    with tempfile.TemporaryDirectory() as folder:
        commands = ours(1, write_inputs, folder)
        for name, words in commands.items():
            with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, HPCPAR_CACHE=cache):
                first = _seconds(words, folder)
                later, bare = (min(_seconds(words + more, folder) for _ in range(2)) for more in ("", " --no-picture"))
            yield f"`{name}` on a tiny case", f"{later:.1f} s", f"`--no-picture`: {bare:.1f} s", f"first: {first:.0f} s"


BENCHMARKS = {"start-up": start_up}
