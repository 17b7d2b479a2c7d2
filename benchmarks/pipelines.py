"""Pipelines and training. The peers are torch and transformers, in the same process."""

import collections
import functools
import os
import tempfile
from typing import Any

import numpy as np
from harness import Rows, best, ours

import hpcpar as hp
from hpcpar.pipeline import Pipeline, make_schedule, simulate

MICROBATCHES = 4


def time_schedules(world: hp.World, folder: str) -> dict[str, Any]:
    import torch
    from torch.distributed import pipelining

    from hpcpar.torch import Stage

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(8))
    )
    x, y = torch.rand(2, 4 * MICROBATCHES, 128, 256)
    loss = torch.nn.MSELoss()
    microbatches = list(zip(x.chunk(MICROBATCHES), y.chunk(MICROBATCHES), strict=True))
    seen = collections.defaultdict(list)

    def layers(n: int, count: int) -> Any:
        return model[8 * n // count : 8 * (n + 1) // count]

    def step(name: str, pipeline: Pipeline) -> None:
        pipeline.step(microbatches, [1 / MICROBATCHES] * MICROBATCHES)
        seen[name].append((pipeline.idle, pipeline.busy))

    def stage(n: int, count: int) -> Stage:
        return Stage(world, layers(n, count), loss=loss if n == count - 1 else None)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=world.rank, world_size=2)
    theirs = pipelining.Schedule1F1B(
        pipelining.PipelineStage(layers(world.rank, 2), world.rank, 2, torch.device("cpu")), MICROBATCHES, loss
    )

    def step_of_torch() -> None:
        layers(world.rank, 2).zero_grad()
        theirs.step(target=y) if world.rank else theirs.step(x)

    works = {name: functools.partial(step, name, Pipeline(world, stage, name)) for name in ("1f1b", "zb-v")}
    gradients = []
    for work in (step_of_torch, works["1f1b"]):
        work()
        gradients.append([p.grad.clone() for p in layers(world.rank, 2).parameters()])
    torch.testing.assert_close(*gradients)
    found: dict[str, Any] = best(world, works | {"torch": step_of_torch}, 1, 12)
    for name, steps in seen.items():
        busy = sum((collections.Counter(busy) for _, busy in steps[2:]), collections.Counter())
        costs = [world.sum(busy[kind] + busy["BW"] * (kind == "B")) for kind in "FBW"]
        timeline = simulate(make_schedule(name, 2, MICROBATCHES), costs)
        idle = world.sum(float(np.median([idle for idle, _ in steps[2:]]))) / 2
        found[f"idle {name}"] = idle, timeline.idle[0] / timeline.makespan
    return found


def schedules() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        found = ours(2, time_schedules, folder)
    for name in ("1f1b", "zb-v"):
        mine = found[name]
        theirs = found["torch"]
        idle, simulated = found[f"idle {name}"]
        beside = f"torch's 1F1B over gloo: {theirs:.3f} s"
        yield f"a torch model on 2 ranks, `{name}`", f"{mine:.3f} s", beside, f"{theirs / mine:.2f}x"
        yield "its idle share", f"{idle:.0%}", f"simulated: {simulated:.0%}", f"{100 * (idle - simulated):+.0f} points"


BENCHMARKS = {"schedules": schedules}
