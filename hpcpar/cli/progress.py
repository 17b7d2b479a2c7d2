"""A progress bar on a terminal, and plain lines in a batch log."""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import hpcpar as hp
from hpcpar.core import clock
from hpcpar.core.errors import say

_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "srun")
_QUIET_SECONDS = 1.0, 60.0
"""A log gets a line for each tenth of the work, but no sooner than the first of these, and no later than the second."""
_SECONDS_TO_LOAD = 3.0
"""Code from the cache has loaded by then."""

hidden = contextvars.ContextVar("hidden", default=False)
"""Whether to show nothing, as for the members of an ensemble."""


def _on_terminal() -> bool:
    """Whether standard error ends on a terminal. A launcher puts a pipe in between, so then its own is looked at."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1 and not sys.stderr.isatty():
            name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(")")
            if name.startswith(_LAUNCHERS):
                return str(Path(f"/proc/{pid}/fd/2").readlink()).startswith(("/dev/pts", "/dev/tty"))
            pid = int(rest.split()[1])
    return sys.stderr.isatty()


@contextlib.contextmanager
def progress(
    world: hp.World, title: str, total: float, done: float = 0, *, quiet: bool = False, intro: str = ""
) -> Iterator[Callable[[float, str], None]]:
    """A function of (work done, a short note) that shows progress on rank 0. It is cheap, and not collective.

    The work is called `title`, and runs from `done` to `total`. An `intro` is printed first.
    If `quiet`, nothing is shown.
    """
    is_shown = not (world.rank or quiet or hidden.get())
    if is_shown and intro:
        print(intro, file=sys.stderr, flush=True)
    if not is_shown:
        yield lambda done, note: None
    elif _on_terminal():
        from rich import console
        from rich import progress as bars

        columns = title, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn(), "{task.description}"
        with bars.Progress(*columns, console=console.Console(stderr=True, force_terminal=True), get_time=_now) as bar:
            task = bar.add_task("", total=total, completed=int(done))
            yield lambda done, note: bar.update(task, completed=done, description=note)
    else:
        yield _Lines(title, total, done)


@contextlib.contextmanager
def silence(is_silent: bool = True) -> Iterator[None]:
    """Within it, this rank shows no progress, unless `is_silent` is false. Not collective."""
    token = hidden.set(hidden.get() or is_silent)
    try:
        yield
    finally:
        hidden.reset(token)


@contextlib.contextmanager
def announcing_compilation(world: hp.World) -> Iterator[None]:
    """Within it, rank 0 says once that kernels are being compiled, unless all come from the cache."""
    message = "compiling kernels, once for this kind of processor; `hpcpar warm` compiles the solvers' usual ones ahead"
    clock.on_compiling = None if world.rank else functools.partial(say, message)
    try:
        yield
    finally:
        clock.on_compiling = None


@contextlib.contextmanager
def compiling(world: hp.World, what: str) -> Iterator[None]:
    """Stop the clock until all ranks have compiled `what`, and say so unless it comes from the cache. Collective."""
    world.barrier()  # the wait for other ranks' earlier work stays on the clock
    message = f"hpcpar: compiling {what}, which is not counted in solve_seconds"
    timer = threading.Timer(_SECONDS_TO_LOAD, print, [message], {"file": sys.stderr, "flush": True})
    if world.rank == 0 and not hidden.get():
        timer.start()
    try:
        with clock.span("compile", what):
            yield
            world.barrier()
    finally:
        timer.cancel()


def _now() -> float:
    """Compiling happens once, so it says nothing of the time that is left."""
    return time.monotonic() - clock.seconds["compile"]


class _Lines:
    def __init__(self, title: str, total: float, done: float) -> None:
        self._title = title
        self._total = total
        self._first = done
        self._begun = self._spoke = _now()
        self._said = done

    def __call__(self, done: float, note: str) -> None:
        now = _now()
        soonest, latest = _QUIET_SECONDS
        due = now - self._spoke > (soonest if done - self._said >= self._total / 10 else latest)
        if done > self._first and (due or done >= self._total):
            left = datetime.timedelta(seconds=round((now - self._begun) * (self._total - done) / (done - self._first)))
            print(f"{self._title}: {done / self._total:4.0%}  {note}  {left} left", file=sys.stderr, flush=True)
            self._spoke = now
            self._said = done
