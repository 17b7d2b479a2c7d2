"""A fine-tuning run: its inputs, its loop with checkpoints and validation, and its results."""

from __future__ import annotations

import datetime
import math
import os
import statistics
from pathlib import Path
from typing import Any, NoReturn, Unpack

import hpcpar as hp
from hpcpar import cli
from hpcpar.core import clock
from hpcpar.core.errors import say
from hpcpar.io.models import pretrained
from hpcpar.solvers.llm import inputs, planning, results
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.corpus import Corpus
from hpcpar.solvers.llm.settings import Settings
from hpcpar.solvers.llm.tokenizing import Encoder
from hpcpar.solvers.llm.trainer import Trainer
from hpcpar.training import NotFinite

_CASE = "batch", "length", "weight_decay", "clip", "seed", "lora"
"""The settings that a resumed run must keep."""


def train(
    model: str | os.PathLike[str],
    text_file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: Settings,
    *,
    world: hp.World | None = None,
    **options: Unpack[cli.RunOptions],
) -> dict[str, Any]:
    """What `hpcpar train` does: train, or resume; write the model; and return the summary. Collective.

    Args:
        model: a folder, or a name on the Hugging Face hub.
        text_file: the data, as plain UTF-8 text or as JSON Lines.
        out: the folder for checkpoints, `model/`, `adapter/`, `metrics.csv`, `overview.png` and `summary.json`.
        settings: the batch, the optimizer and the mesh.
        world: all ranks; by default `hp.init()`.
        options: those of every run, such as `overwrite`.
    """
    world = world or hp.init()
    folder = Path(out)
    earlier = cli.earlier_case(world, folder)
    if not isinstance(earlier, dict):  # there is none, or it is another program's
        earlier = {}
    with clock.span("file", "read the model and the data"):
        settings.replicas(world.size)
        source = pretrained.locate(world, model, weights=False)
        _refuse_to_replace(world, folder, source, text_file, settings.validation)
        if not (earlier or options.get("overwrite")):
            _refuse_other_models(world, folder)
        config = inputs.read_config(world, source, settings)
        has_room_for_a_copy = planning.check_fit(world, config, settings)
        date = earlier.get("date") or world.broadcast(datetime.date.today().isoformat())
        with world.together(f"read {source}"):
            encoder = Encoder(source, config.vocab_size, datetime.date.fromisoformat(date))
        if "text" in earlier and not options.get("overwrite"):
            data = inputs.read_as_first_release(world, Path(text_file), source, config, settings)
            data.case["lr"] = earlier.get("lr")
        else:
            data = inputs.read_data(world, Path(text_file), encoder, settings, for_training=True)
        held_out = None
        if settings.validation is not None:
            held_out = inputs.read_data(world, Path(settings.validation), encoder, settings, for_training=False)
        del encoder
        source = pretrained.locate(world, model, weights=True)
        with world.together(f"read {source}"):
            weights = config.weights(source)
            case = {"model": weights.fingerprint(), **data.case} | {name: getattr(settings, name) for name in _CASE}
    if settings.lora:
        case["lora_alpha"] = settings.lora_alpha or settings.lora
    trainer = Trainer(world, config, weights, settings)
    if trainer.precision != settings.precision and world.rank == 0:
        say("a CPU gains nothing from bfloat16, so this run computes in float32")
    state: dict[str, Any] = {"optimizer": trainer.optimizer, "losses": [], "idle": []}
    with cli.Attempt(world, folder, state, case, **options) as attempt:
        if earlier.get("lora") and not settings.lora:
            results.remove_adapter(world, folder)
        _check_same_config(state, config, folder)
        if attempt.step > settings.steps:
            raise hp.InputError(f"{folder} is already at step {attempt.step}, past --steps; use --overwrite")
        _note_rate(world, state, settings, case, attempt.step)
        keys: dict[str, Any] = {"steps": settings.steps, "keep_dtype": settings.keep_dtype or None}
        if summary := attempt.earlier(["model/config.json", "overview.png"], **keys):
            return summary
        loop = _Loop(world, folder, attempt, state, trainer, settings, held_out and held_out.corpus)
        loop.run(data.corpus, background=has_room_for_a_copy)
        seconds = attempt.seconds()
        with clock.span("file", "write the results"):
            name = str(source.resolve() if Path(model).expanduser().is_dir() else model)
            results.write_weights(world, folder, name, config, weights, settings, trainer.optimizer.shards())
            with world.together(f"write into {folder}"):
                if world.rank == 0:
                    results.draw(folder / "overview.png", state["losses"], state["validation_losses"])
        keys["tokens_per_second"] = state["tokens"] / (seconds - state["validation_seconds"])
        keys |= {"idle": statistics.fmean(state["idle"]), "precision": trainer.precision}
        keys |= {"stage_layers": _stage_layers(config, settings, trainer.blocks), "rows": data.corpus.rows}
        keys |= {"too_long": data.too_long, "validation_too_long": held_out.too_long if held_out else 0}
        keys |= {"losses": state["losses"], "validation_losses": state["validation_losses"]}
        return cli.write_summary(world, folder, seconds, **keys)


class _Loop:
    """The steps of one attempt. Checkpoints of release 0.1.0 lack what it adds to the `state`."""

    def __init__(
        self,
        world: hp.World,
        folder: Path,
        attempt: cli.Attempt,
        state: dict[str, Any],
        trainer: Trainer,
        settings: Settings,
        held_out: Corpus | None,
    ) -> None:
        self._world = world
        self._attempt = attempt
        self._state = state
        self._trainer = trainer
        self._settings = settings
        self._held_out = held_out
        self._metrics = results.Metrics(world, folder, afresh=attempt.step == 0)
        state.setdefault("tokens", attempt.step * settings.batch * (settings.length - 1))
        state.setdefault("validation_losses", [])
        state.setdefault("validation_seconds", 0.0)

    def run(self, corpus: Corpus, *, background: bool) -> None:
        world = self._world
        state = self._state
        settings = self._settings
        with cli.progress(world, "train", settings.steps, self._attempt.step) as show:
            for step in self._attempt.steps(settings.steps, background=background):
                if step == 0 and self._held_out and not state["validation_losses"]:
                    self._metrics.append(0, validation_loss=self._validate(0))
                found = self._step(corpus, step)
                done = step + 1
                if done == settings.steps and not self._trainer.has_finite_weights():  # no later loss would show it
                    self._diverged(f"the weights are not finite after step {done}", weights_of=done)
                if done % settings.validate_every == 0 or done == settings.steps:
                    found["validation_loss"] = self._validate(done)
                seconds = self._attempt.seconds()
                self._metrics.append(done, tokens=state["tokens"], seconds=round(seconds, 3), **found)
                note = f"loss {found['loss']:.4f}, gradient {found['gradient_norm']:.3g}"
                note += "".join(f", validation {entry['loss']:.4f}" for entry in state["validation_losses"][-1:])
                show(done, f"{note}, {state['tokens'] / (seconds - state['validation_seconds']):,.1f} tokens/s")

    def _step(self, corpus: Corpus, step: int) -> dict[str, Any]:
        trainer = self._trainer
        batch = trainer.fetch(corpus, corpus.rows_of(step, self._settings.batch))
        trainer.optimizer.lr = self._settings.rate(step)
        try:
            loss = trainer.step(batch)
        except NotFinite:
            loss = math.nan
        if not math.isfinite(loss):
            self._diverged(f"the loss or its gradient is not finite in step {step + 1}", weights_of=step)
        self._state["losses"].append(loss)
        self._state["tokens"] += batch.predicted
        self._state["idle"].append(self._world.sum(trainer.pipeline.idle) / self._world.size)
        return {"loss": loss, "lr": trainer.optimizer.lr, "gradient_norm": trainer.optimizer.norm}

    def _validate(self, done: int) -> float | None:
        if self._held_out is None:
            return None
        begun = self._attempt.seconds()
        loss = self._trainer.evaluate(self._held_out)
        if not math.isfinite(loss):
            self._diverged(f"the validation loss is not finite after step {done}", weights_of=done)
        self._state["validation_losses"].append({"step": done, "loss": loss})
        self._state["validation_seconds"] += self._attempt.seconds() - begun
        return loss

    def _diverged(self, what: str, *, weights_of: int) -> NoReturn:
        """A checkpoint of the very weights that failed is no place to go on from."""
        kept = self._attempt.reject(weights_of)
        start = "there is no earlier checkpoint, so it starts again" if kept is None else f"it goes on from step {kept}"
        raise hp.RunError(f"{what}. Give the same command with a lower --lr or a --warmup: {start}")


def _refuse_to_replace(world: hp.World, folder: Path, *given: str | os.PathLike[str] | None) -> None:
    with world.together(f"use {folder}"):
        for path in map(Path, filter(None, given)):
            if any(path.resolve().is_relative_to((folder / name).resolve()) for name in ("model", "adapter")):
                raise hp.InputError(f"the result would replace the input, {path}; choose another folder for it")


def _refuse_other_models(world: hp.World, folder: Path) -> None:
    """In a folder that holds no run. One with a summary has had its checkpoints deleted, and `Attempt` judges it."""
    with world.together(f"use {folder}"):
        for path in (folder / "model", folder / "adapter") if world.rank == 0 else ():
            if path.exists() and not (folder / "summary.json").exists():
                raise hp.InputError(f"{path} is not from a run, and the result could replace it; {cli.AFRESH}")


def _stage_layers(config: Config, settings: Settings, blocks: list[range]) -> list[int]:
    layers = config.num_hidden_layers
    return [layers] if settings.is_layerwise else [len(range(max(b.start, 1), min(b.stop, layers + 1))) for b in blocks]


def _note_rate(world: hp.World, state: dict[str, Any], settings: Settings, case: dict[str, Any], done: int) -> None:
    """A resumed run may take another rate, if it has steps left for it."""
    now = f"--lr {settings.lr!r} --lr-schedule {settings.lr_schedule} --warmup {settings.warmup}"
    before = state.get("rate", f"--lr {case.get('lr')!r} --lr-schedule constant --warmup 0")
    if done and before != now:
        if done == settings.steps:
            raise hp.InputError(f"all {done} steps were made with {before}; raise --steps, or use --overwrite")
        if world.rank == 0:
            say(f"the run had {before}, and goes on with {now}")
    state["rate"] = now


def _check_same_config(state: dict[str, Any], config: Config, folder: Path) -> None:
    """Refuse a checkpoint that was made with another config.json, and have later checkpoints record this one.

    It is in the state, not the case, because checkpoints of release 0.1.0 lack it, and must still resume.
    """
    now = config.training_settings()
    for key, before in state.get("config", {}).items():
        if before != now[key]:
            raise hp.InputError(
                f"{folder} belongs to another case: in the model's config.json, {key} was {before} and is now "
                f"{now[key]}; restore the file, or start afresh with --overwrite"
            )
    state["config"] = now
