"""`hpcpar flux`."""

from pathlib import Path
from typing import Annotated

import typer

from hpcpar import cli
from hpcpar.solvers.flux.evolution import evolve


@cli.command
def flux(options: cli.Options, case: Annotated[Path, typer.Argument(metavar="CASE.toml")]) -> None:
    """Evolve the Sun's surface magnetic field by flows, diffusion and sources.

    Example: mpiexec -n 4 hpcpar flux case.toml --out results
    """
    summary = evolve(case, options.out, options.world, **options.run)
    cli.conclude(options.world, options.out, summary, "{steps:,} steps")
