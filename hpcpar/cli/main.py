"""The `hpcpar` program."""

from __future__ import annotations

import atexit
import contextlib
import gc
import sys
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, Any

import typer

import hpcpar as hp
from hpcpar.comm import excepthook, library
from hpcpar.core.garbage import collected_rarely


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hpcpar {hp.__version__}")
        raise typer.Exit


def _root(version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """Solvers that run on any number of ranks: mpiexec -n 4 hpcpar COMMAND ... --out DIR"""


def _listed(point: EntryPoint) -> Any:
    """A command, for the list of all. One that lacks an extra is listed too, and says so when it is run."""
    try:
        return point.load()
    except hp.InputError:

        def unavailable() -> None:
            """Needs an extra that is not installed. Run it to see which."""
            point.load()

        return unavailable


def main() -> None:
    """Run the command that the arguments name. Only its own module is imported."""
    excepthook.install()
    atexit.register(gc.freeze)  # the interpreter would search all objects once more as it ends
    words = sys.argv[1:] or ["--help"]
    commands = {point.name: point for point in entry_points(group="hpcpar.commands")}
    app = typer.Typer(callback=_root, add_completion=False)
    for name in [words[0]] if words[0] in commands else sorted(commands):
        with collected_rarely():
            app.command(name)(command := commands[name].load() if name == words[0] else _listed(commands[name]))
        if name == words[0]:  # a command may complete the words, where it takes more than Typer can parse
            words = getattr(command, "complete", list)(words)
    try:
        with contextlib.redirect_stdout(None if "--help" in words and library.launcher_rank() else sys.stdout):
            status = typer.main.get_command(app).main(words, prog_name="hpcpar", standalone_mode=False)
    except typer.TyperException as error:
        topic = f"hpcpar {words[0]}" if words[0] in commands else "hpcpar"
        raise hp.InputError(f"{error.format_message()} (see `{topic} --help`)") from error
    sys.exit(1 if status else 0)
