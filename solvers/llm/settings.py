"""The user's choices for training, and the mesh and the schedule that they make."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import pydantic

import hpcpar as hp
from hpcpar import pipeline

PRECISIONS = "float32", "bfloat16"
LR_SCHEDULES = "constant", "linear", "cosine"
_MOST_TOKENS = 2048
"""Of a microbatch on one rank, unless a single row has more."""
_SHARDED_CHUNKS = 8
"""A rank of a fully sharded pipeline has up to so many stages, of which two are whole at a time."""


def size_in_bytes(size: int | str, option: str) -> int:
    """A size such as "80GB" or "512MiB"; a number is bytes."""
    try:
        if (found := int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))) >= 1000:
            return found
    except (pydantic.ValidationError, OverflowError):
        pass
    raise hp.InputError(f"{option} takes a size with its unit, such as 80GB or 512MiB, not {size!r}")


def one_of(given: str, choices: Sequence[str], option: str) -> str:
    """The choice, in any letter case."""
    if given.lower() not in choices:
        raise hp.InputError(f"{option} must be one of {', '.join(choices)}, not {given!r}")
    return given.lower()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `hpcpar train`; docs/language-models.md has the details.

    Attributes:
        steps: the optimizer's steps in all, those of a resumed run included.
        batch, length: the global batch is (batch, length) tokens.
        dp, pp, cp, tp: the sizes of data, pipeline, context and tensor parallelism. `dp` takes the ranks left over.
        shard: whether the ranks of `dp` and `cp` split the parameters and gradients too (ZeRO-3, FSDP).
        schedule, chunks, recompute: as for `hpcpar.pipeline.Pipeline`. "auto" is 1F1B, or with `shard` breadth-first.
        microbatches: in each pipeline; by default enough to keep the bubble and the activations small.
        lr, weight_decay, clip, offload: as for `hpcpar.training.AdamW`.
        lr_schedule, warmup: the rate rises from 0 in `warmup` steps, and then stays, or decays to 0 at `steps`.
        precision: that of matrix products and attention, on a GPU.
        lora, lora_alpha: the rank of LoRA's adapters, which alone are then trained; and alpha, by default the rank.
        validation, validate_every: data whose loss is found at the start, after every so many steps, and at the end.
        ignore_keys: those of JSON Lines that are to be left out.
        keep_dtype: whether the weights are saved in the types of the input's, and not in float32.
        memory: what a rank may take, such as "80GB"; by default its share of the device.
        seed: if given, shuffles the data in each epoch. It also draws LoRA's initial weights.
    """

    steps: int
    batch: int
    length: int
    dp: int | None = None
    pp: int = 1
    cp: int = 1
    tp: int = 1
    shard: bool = False
    schedule: str = "auto"
    chunks: int | None = None
    microbatches: int | None = None
    recompute: bool = False
    offload: bool = False
    lr: float = 1e-5
    lr_schedule: str = "constant"
    warmup: int = 0
    weight_decay: float = 0.01
    clip: float | None = None
    precision: str = "float32"
    lora: int | None = None
    lora_alpha: float | None = None
    validation: str | os.PathLike[str] | None = None
    validate_every: int = 100
    ignore_keys: Sequence[str] = ()
    keep_dtype: bool = False
    memory: int | str | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        counts = "steps", "batch", "dp", "pp", "cp", "tp", "microbatches", "lora", "validate_every"
        for name, least in (dict.fromkeys(counts, 1) | {"length": 2, "seed": 0, "warmup": 0}).items():
            if (value := getattr(self, name)) is not None and value < least:
                raise hp.InputError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
        if not (0 <= self.lr < math.inf and 0 <= self.weight_decay < math.inf and (self.clip is None or self.clip > 0)):
            raise hp.InputError("--lr and --weight-decay must be finite and not negative, and --clip positive")
        if self.lora_alpha is not None and not (self.lora and 0 < self.lora_alpha < math.inf):
            raise hp.InputError("--lora-alpha must be positive, and needs --lora")
        if self.memory is not None:
            size_in_bytes(self.memory, "--memory")
        has_stages = self.pp > 1 or (self.chunks or 1) > 1
        automatic = "breadth-first" if self.shard and has_stages else "1f1b"
        keys = self.ignore_keys.split(",") if isinstance(self.ignore_keys, str) else self.ignore_keys
        normalized = {
            "schedule": automatic if self.schedule.lower() == "auto" else self.schedule,
            "precision": one_of(self.precision, PRECISIONS, "--precision"),
            "lr_schedule": one_of(self.lr_schedule, LR_SCHEDULES, "--lr-schedule"),
            "ignore_keys": tuple(key.strip().lower() for key in keys),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)
        pipeline.make_schedule(self.schedule, 1, 1, self.chunks)

    @property
    def stages(self) -> int:
        """The number of stages that the schedule asks for, over all ranks of a pipeline."""
        return self.pp * (self.chunks or pipeline.SCHEDULES[self.schedule.lower()].chunks)

    @property
    def is_layerwise(self) -> bool:
        """Whether each block is made a stage, since stages are what is gathered, or recomputed, one at a time."""
        return self.stages == 1 and (self.shard or self.recompute)

    def schedule_for(self, layers: int) -> tuple[str, int]:
        """The name of the schedule that runs a model of so many `layers`, and its stages on each rank."""
        if self.is_layerwise:
            return "interleaved", layers + 2
        if self.shard and self.chunks is None and self.schedule.lower() == "breadth-first":
            return self.schedule, max(1, min(_SHARDED_CHUNKS, layers // self.pp))
        return self.schedule, self.stages // self.pp

    def replicas(self, ranks: int) -> int:
        """The size of data parallelism, in a job of so many `ranks`."""
        others = self.pp * self.cp * self.tp
        if (dp := self.dp or max(ranks // others, 1)) * others != ranks:
            sizes = f"--dp {self.dp} x " * bool(self.dp) + f"--pp {self.pp} x --cp {self.cp} x --tp {self.tp}"
            raise hp.InputError(f"{sizes} must {'equal' if self.dp else 'divide'} the number of ranks, {ranks}")
        return dp

    def axes(self, world: hp.World) -> Any:
        """The `World.mesh`. Tensor parallelism talks most, so its ranks are neighbors. Collective."""
        return world.mesh(pipeline=self.pp, data=self.replicas(world.size), context=self.cp, tensor=self.tp)

    def mesh(self, world: hp.World) -> list[hp.World]:
        """The worlds along the data, pipeline and context axes. Collective."""
        mesh = self.axes(world)
        return [mesh.data, mesh.pipeline, mesh.context]

    def microbatches_for(self, rows: int) -> int:
        """The number of microbatches, for a pipeline with so many `rows`."""
        for_bubble = pipeline.SCHEDULES[self.schedule.lower()].depth * self.pp if self.pp > 1 else 1
        for_memory = math.ceil(rows / max(_MOST_TOKENS * self.cp // self.length, 1))
        return min(self.microbatches or max(for_bubble, for_memory), rows)

    @property
    def lora_scale(self) -> float:
        """alpha / rank."""
        return self.lora_alpha / self.lora if self.lora and self.lora_alpha else 1.0

    def rate(self, step: int) -> float:
        """The learning rate of a step, from 0, as in transformers' schedules."""
        if step < self.warmup:
            return self.lr * step / self.warmup
        done = (step - self.warmup) / max(self.steps - self.warmup, 1)
        return (
            self.lr
            * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.lr_schedule]
        )
