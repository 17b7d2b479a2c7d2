"""The options that every solver's command has."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, overload

import typer

import hpcpar as hp
from hpcpar.cli.attempt import RunOptions
from hpcpar.cli.figures import no_pictures
from hpcpar.cli.progress import announcing_compilation
from hpcpar.run import signals
from hpcpar.run.lock import holding


class DeviceChoice(enum.StrEnum):
    """The values of `--device`."""

    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"


DeviceOption = Annotated[
    DeviceChoice, typer.Option(case_sensitive=False, help="auto takes GPUs if every rank has one.")
]


@dataclasses.dataclass
class Options:
    """What the user gave for the common options."""

    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")]
    device: DeviceOption = DeviceChoice.auto
    threads: Annotated[int | None, typer.Option(min=1, help="For each rank; by default its share of the node.")] = None
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh, dropping DIR's checkpoints.")] = False
    checkpoint_every: Annotated[str, typer.Option(metavar="STEPS|TIME", help="Such as 500, or 10min.")] = "10min"
    max_wall: Annotated[str | None, typer.Option(metavar="TIME", help="Stop behind a checkpoint by then.")] = None
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="End the job if a rank waits so long.")] = None
    profile: Annotated[bool, typer.Option("--profile", help="Time the ranks, and write DIR/trace.json.")] = False
    no_picture: Annotated[bool, typer.Option("--no-picture", help="Draw nothing, which saves a second.")] = False

    @property
    def run(self) -> RunOptions:
        """The keywords for a solver's Python call."""
        every = int(self.checkpoint_every) if self.checkpoint_every.isdecimal() else self.checkpoint_every
        return {"overwrite": self.overwrite, "checkpoint_every": every, "max_wall": self.max_wall}

    @functools.cached_property
    def world(self) -> hp.World:
        """The job's ranks, on the chosen device."""
        return hp.init(self.device.value, threads=self.threads, timeout=self.timeout)


Function = Callable[..., None]


@overload
def command(function: Function) -> Function: ...
@overload
def command(*, needs_folder: bool) -> Callable[[Function], Function]: ...
def command(function: Function | None = None, *, needs_folder: bool = True) -> Any:
    """Give `function(options, ...)` the common options, beside the Typer parameters that follow its first.

    The command holds its `--out` folder while it runs. Without `needs_folder`, that option may be left out, and the
    folder is then a temporary one. Decorating is not collective.
    """
    if function is None:
        return functools.partial(command, needs_folder=needs_folder)
    own = list(inspect.signature(function, eval_str=True).parameters.values())[1:]
    common = dict(inspect.signature(Options, eval_str=True).parameters)
    if not needs_folder:
        common["out"] = common["out"].replace(default=None)

    def run(**given: Any) -> None:
        options = Options(**{name: given.pop(name) for name in common})
        signals.listen((signal.SIGUSR1,))  # SLURM's warning may come during set-up, or while results are written
        world = options.world
        with contextlib.ExitStack() as stack:
            stack.enter_context(announcing_compilation(world))
            stack.enter_context(no_pictures(options.no_picture))
            if options.out is None:
                options.out = Path(world.broadcast(stack.enter_context(tempfile.TemporaryDirectory())))
            else:
                stack.enter_context(holding(world.comm, options.out))
            if options.profile:
                stack.enter_context(hp.profile(world, options.out / "trace.json"))
            function(options, **given)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *common.values())]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    run.__name__ = function.__name__
    run.__doc__ = function.__doc__
    return run
