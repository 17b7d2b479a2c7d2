"""What training leaves in its folder: the model, the adapter, the table of metrics and the picture."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import hpcpar as hp
from hpcpar import cli
from hpcpar.io.models import pretrained, saving
from hpcpar.io.tabular.history import History
from hpcpar.solvers.llm import lora
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.placements import shapes
from hpcpar.solvers.llm.settings import Settings
from hpcpar.training import Placement

_METRICS = "loss", "validation_loss", "lr", "gradient_norm", "tokens", "seconds"


class Metrics:
    """metrics.csv, which gets a row after each step. A resumed run first drops those of steps that it repeats."""

    def __init__(self, world: hp.World, folder: Path, *, afresh: bool) -> None:
        self._world = world
        self._table = History(folder / "metrics.csv", list(_METRICS), first="step")
        with world.together(f"write {self._table.path}"):
            if world.rank == 0:
                self._table.open()  # which refuses a file with other columns
                if afresh:
                    self._table.path.unlink()
                    self._table.open()

    def append(self, step: int, **values: float | None) -> None:
        """Collective."""
        with self._world.together(f"write {self._table.path}"):
            if self._world.rank == 0:
                self._table.append(step, [values.get(name) for name in _METRICS])


def write_weights(
    world: hp.World,
    folder: Path,
    model: str,
    config: Config,
    weights: pretrained.Weights,
    settings: Settings,
    trained: dict[str, hp.Shard],
) -> None:
    """`model/`, and with LoRA `adapter/`, from the optimizer's shards. Collective."""
    blocks = range(config.num_hidden_layers + 2)
    tensors = {
        name: (shape, weights.dtypes[name] if settings.keep_dtype else "float32")
        for block in blocks
        for name, shape in config.shapes(block).items()
    }
    shard_of: Any = functools.partial(_on_host, world, trained)
    if settings.lora:
        all_shapes = {name: shape for b in blocks for name, shape in shapes(config, b, settings.lora).items()}
        factors = {name: _gathered(world, shard_of(name)).reshape(all_shapes[name]) for name in trained}
        described = lora.peft_config(model, settings.lora, settings.lora_alpha or settings.lora)
        saving.write_adapter(world, folder / "adapter", described, factors)
        shard_of = functools.partial(_merged_rows, world, weights, factors, settings.lora_scale)
    saving.write_model(world, folder / "model", weights.folder, tensors, shard_of)


def remove_adapter(world: hp.World, folder: Path) -> None:
    """That of an earlier run in the folder, which would pass for the new run's. Collective."""
    with world.together(f"write into {folder}"):
        if world.rank == 0 and (folder / "adapter").exists():
            shutil.rmtree(folder / "adapter")


def _on_host(world: hp.World, shards: dict[str, hp.Shard], name: str) -> hp.Shard:
    return shards[name]._replace(values=world.to_host(shards[name].values))


def _gathered(world: hp.World, shard: hp.Shard) -> Any:
    whole = np.zeros(shard.shape, np.float32)
    whole[tuple(slice(lo, lo + n) for lo, n in zip(shard.start, shard.values.shape, strict=True))] = shard.values
    return world.sum(whole)


def _merged_rows(world: hp.World, weights: pretrained.Weights, factors: Any, scale: float, name: str) -> hp.Shard:
    """An even share of a weight, which is read again, since the optimizer has none that are frozen."""
    mine = Placement(weights.shapes[name]).share(0, world.rank, world.size)
    values = lora.merged(name, weights.read(name, mine.index), mine.index[0], factors, scale)
    return hp.Shard(values, mine.start, mine.shape)


def draw(path: Path, losses: list[float], validation: list[dict[str, float]]) -> None:
    """The losses against the updates that had been made."""
    if not cli.draws(path):
        return
    with cli.figure(path) as figure:
        axes = figure.subplots()
        axes.plot(range(len(losses)), losses, ".-" if len(losses) < 100 else "-", label="training")
        if validation:
            axes.plot([v["step"] for v in validation], [v["loss"] for v in validation], "o-", label="validation")
            axes.legend()
        axes.set(xlabel="steps done", ylabel="loss (nats a token)")
        axes.set_title(f"training loss: from {losses[0]:.4g} to {losses[-1]:.4g}")
        axes.locator_params(axis="x", integer=True)
