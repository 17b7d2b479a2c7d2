"""`hpcpar schedule`."""

import time
from typing import Annotated

from typer import Argument, Option

from hpcpar import pipeline
from hpcpar.cli.figures import draws
from hpcpar.cli.options import Options, command
from hpcpar.cli.summary import claim, conclude, write_summary

Costs = tuple[float, float, float]


@command
def schedule(
    options: Options,
    name: Annotated[str, Argument(metavar="NAME", help=f"One of {', '.join(pipeline.SCHEDULES)}.")],
    stages: Annotated[int, Option(min=1, metavar="P", help="The pipeline's ranks.")],
    microbatches: Annotated[int, Option(min=1, metavar="M")],
    chunks: Annotated[int | None, Option(min=1, metavar="V", help="The runs of layers on each rank.")] = None,
    costs: Annotated[Costs, Option(metavar="F B W", help="For a rank and a microbatch.")] = (1, 1, 1),
    message: Annotated[float, Option(metavar="COST", help="Of a transfer between ranks.")] = 0,
) -> None:
    """Simulate a pipeline schedule, and draw it.

    Example: hpcpar schedule zb-v --stages 4 --microbatches 8 --costs 1 1 1 --out chart
    """
    world = options.world
    path = options.out / "schedule.png"
    begun = time.perf_counter()
    timeline = pipeline.simulate(pipeline.make_schedule(name, stages, microbatches, chunks), costs, message)
    seconds = time.perf_counter() - begun
    keys = {"makespan": timeline.makespan, "peak_activations": max(timeline.peak_activations)}
    keys |= {"idle": max(timeline.idle), "gaps": max(timeline.gaps)}
    with claim(world, options.out, lambda summary: "makespan" in summary, overwrite=options.overwrite):
        with world.together(f"write {path}"):
            if world.rank == 0 and draws(path):
                pipeline.draw(timeline, path, f"{name.lower()}, {microbatches} microbatches")
        summary = write_summary(world, options.out, seconds, **keys)
    what = "makespan {makespan:g}, peak activations {peak_activations:g}, idle {idle:g}, gaps {gaps:g}; simulated"
    conclude(world, options.out, summary, what, path.name)
