"""Rank the meshes and schedules for a training job by their simulated time, within a budget of memory."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import hpcpar as hp
from hpcpar import pipeline
from hpcpar.io.models import pretrained
from hpcpar.solvers.llm import inputs, rates
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.estimates import Estimate, Model
from hpcpar.solvers.llm.settings import Settings, size_in_bytes

MOST_RANKS = 1 << 20
_SHOWN = 10
_SCHEDULES = "1f1b", "zb-h1", "zb-v", "interleaved"
_MOST_MICROBATCHES = 256
_MARGIN = 1.15
"""The error of an estimate of memory. Only beyond it is a job refused whose budget the user did not give."""
_MESH = "dp", "pp", "cp", "tp", "shard", "schedule", "chunks", "microbatches", "recompute"


class Plan(NamedTuple):
    """Settings for a job, the simulated seconds of a step, and the most bytes that a rank takes."""

    settings: Settings
    seconds: float
    memory: int

    @property
    def mesh(self) -> dict[str, Any]:
        """The settings that the planner chose."""
        return {name: getattr(self.settings, name) for name in _MESH}

    @property
    def options(self) -> str:
        """The same as options of `hpcpar train`."""
        s = self.settings
        words = [f"--{axis} {size}" for axis in ("dp", "pp", "cp", "tp") if (size := getattr(s, axis)) > 1]
        words += ["--shard"] * s.shard + [f"--schedule {s.schedule}"] * (s.pp > 1)
        return " ".join([*words, f"--microbatches {s.microbatches}", *["--recompute"] * s.recompute])


def gigabytes(size: float) -> str:
    """For people."""
    return f"{size / 1e9:,.2f} GB"


def _divisors(n: int, most: int) -> list[int]:
    return [d for d in range(1, min(n, most) + 1) if n % d == 0]


def _candidates(config: Config, given: Settings, ranks: int) -> Iterator[Settings]:
    """The `given` settings on each mesh in which every rank has work, with each schedule."""
    layers = config.num_hidden_layers
    for tp in _divisors(ranks, min(config.num_attention_heads, config.vocab_size)):
        for pp in _divisors(ranks // tp, layers):
            for dp in _divisors(ranks // (tp * pp), given.batch):
                if (cp := ranks // (tp * pp * dp)) >= given.length:
                    continue
                rows = min(-(-given.batch // dp), _MOST_MICROBATCHES)
                counts = sorted({min(rows, pp << n) for n in range(rows.bit_length() + 1)})
                ways = [(name, False) for name in _SCHEDULES[: None if pp > 1 else 1]]
                ways = [way for way in ways if pp * pipeline.SCHEDULES[way[0]].chunks <= layers]
                ways += [("auto", True)] * (dp * cp > 1)
                for way, microbatches, recompute in itertools.product(ways, counts, (False, True)):
                    chosen: Any = dp, pp, cp, tp, way[1], way[0], None, microbatches, recompute
                    yield dataclasses.replace(given, **dict(zip(_MESH, chosen, strict=True)))


def _estimates(config: Config, given: Settings, ranks: int, device: str, budget: float) -> Iterator[Estimate]:
    """Those that may fit."""
    model = functools.cache(lambda tp: Model(config, tp, given.lora))
    estimates = (Estimate(model(s.tp), s, ranks, device) for s in _candidates(config, given, ranks))
    return (estimate for estimate in estimates if estimate.least_memory() <= budget)


def rank_plans(
    world: hp.World, config: Config, settings: Settings, ranks: int, budget: float, bandwidth: float | None = None
) -> list[Plan]:
    """The best plan of each of the best meshes that fit the `budget`, by the speed of a `world` of one rank."""
    estimates = list(_estimates(config, settings, ranks, world.device, budget))
    if not estimates:
        return []
    measured = rates.measure(world, config, settings.precision if world.device == "gpu" else "float32")
    byte = 1 / bandwidth if bandwidth else 2 * measured.copy  # within a node, MPI copies twice
    bounds = [estimate.least_seconds(measured, byte) for estimate in estimates]
    best: dict[Any, Plan] = {}
    for bound, n in sorted(zip(bounds, itertools.count())):
        estimate = estimates[n]
        s = estimate.settings
        mesh = s.dp, s.pp, s.cp, s.tp, s.shard
        if len(best) >= _SHOWN and bound > sorted(plan.seconds for plan in best.values())[_SHOWN - 1]:
            break
        if (mesh not in best or bound < best[mesh].seconds) and (memory := estimate.memory()) <= budget:
            found = Plan(s, estimate.seconds(measured, byte), round(memory))
            best[mesh] = min(best.get(mesh, found), found, key=lambda plan: plan.seconds)
    return sorted(best.values(), key=lambda plan: plan.seconds)[:_SHOWN]


def _what_would_fit(config: Config, settings: Settings, ranks: int, device: str, budget: float) -> str:
    """Advice, where no mesh of so many ranks does."""

    def fits(given: Settings, count: int) -> bool:
        return any(e.memory() <= budget for e in _estimates(config, given, count, device, budget))

    cures = ["with --lora 16"] if not settings.lora and fits(dataclasses.replace(settings, lora=16), ranks) else []
    more = next((ranks << n for n in range(1, 11) if ranks << n <= MOST_RANKS and fits(settings, ranks << n)), None)
    cures += [f"on {more:,} ranks with as much memory each"] if more else []
    return f"It would fit {', or '.join(cures)}" if cures else "Give each rank more memory, or shorten --length"


def check_fit(world: hp.World, config: Config, settings: Settings) -> bool:
    """Refuse a job that cannot fit. Returns whether there is room for a checkpoint's copy too. Collective."""
    budget = world.min(world.memory) if settings.memory is None else size_in_bytes(settings.memory, "--memory")
    alone = world.split(world.rank)
    has_room = True
    with world.together("plan the job"):
        if world.rank == 0:
            estimate = Estimate(Model(config, settings.tp, settings.lora), settings, world.size, world.device)
            needed = estimate.memory()
            has_room = world.device == "gpu" or _MARGIN * needed + estimate.checkpoint() < budget
            if needed > budget * (_MARGIN if settings.memory is None else 1):
                if plans := rank_plans(alone, config, settings, world.size, budget):
                    advice = f"With {plans[0].options} it needs {gigabytes(plans[0].memory)}; `hpcpar plan` lists more"
                else:
                    advice = _what_would_fit(config, settings, world.size, world.device, budget)
                raise hp.InputError(
                    f"this job needs about {gigabytes(needed)} on a rank, which has {gigabytes(budget)} "
                    f"(--memory sets that). {advice}"
                )
    return world.broadcast(has_room)


def plan(
    model: str | os.PathLike[str],
    settings: Settings,
    ranks: int,
    memory: int | str,
    *,
    bandwidth: int | str | None = None,
    world: hp.World | None = None,
) -> list[Plan]:
    """What `hpcpar plan` does: up to ten plans, the fastest first. `InputError` if none fits. Collective.

    Args:
        model: a folder, or a name on the Hugging Face hub. Its weights are not needed.
        settings: the job's. Those of the mesh and the schedule are replaced.
        ranks: the job's number of ranks.
        memory: what each may take, such as "80GB".
        bandwidth: the bytes that a rank sends in a second, such as "12GB"; by default as within a node.
        world: its rank 0 stands for the job's ranks, and is timed. By default `hp.init()`.
    """
    world = world or hp.init()
    if not 1 <= ranks <= MOST_RANKS:
        raise hp.InputError(f"--ranks must be from 1 to {MOST_RANKS:,}, not {ranks}")
    budget = size_in_bytes(memory, "--memory")
    speed = None if bandwidth is None else size_in_bytes(str(bandwidth).removesuffix("/s"), "--bandwidth")
    config = inputs.read_config(world, pretrained.locate(world, model, weights=False), settings)
    alone = world.split(world.rank)
    plans = []
    with world.together("plan the job"):
        if world.rank == 0 and not (plans := rank_plans(alone, config, settings, ranks, budget, speed)):
            if not any(_candidates(config, settings, ranks)):
                raise hp.InputError(f"no mesh gives work to each of {ranks:,} ranks; take fewer, or a larger --batch")
            advice = _what_would_fit(config, settings, ranks, world.device, budget)
            raise hp.InputError(f"no plan for --ranks {ranks} fits {gigabytes(budget)} a rank. {advice}")
    return world.broadcast(plans)
