"""Read and check what training takes, as far as that goes without the weights."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hpcpar as hp
from hpcpar.core.errors import say
from hpcpar.io.models import pretrained
from hpcpar.solvers.llm import text, tokenizing
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.corpus import Corpus
from hpcpar.solvers.llm.settings import Settings

_LINES_NAMED = 5


class Data(NamedTuple):
    """A file's rows; what stands for them in the run's case; and the number of examples that were too long."""

    corpus: Corpus
    case: dict[str, Any]
    too_long: int = 0


def read_config(world: hp.World, source: Path, settings: Settings) -> Config:
    """The model's, if it can be trained with these settings. Collective."""
    config: Any = None
    with world.together(f"read {source}"):
        if world.rank == 0:
            config = Config.read(source)
            config.warn_of_unknown_keys()
            if config.attention_dropout:
                raise hp.InputError(f"{source}: training with attention_dropout is not implemented; set it to 0")
            stages = settings.pp * settings.schedule_for(config.num_hidden_layers)[1]
            if stages > config.num_hidden_layers and not settings.is_layerwise:
                raise hp.InputError(
                    f"--pp {settings.pp} with {settings.schedule} makes {stages} stages, "
                    f"and the model has only {config.num_hidden_layers} layers"
                )
            config.check_tensor_parallelism(settings.tp)
    found: Config = world.broadcast(config)
    return found


def read_data(
    world: hp.World, path: Path, encoder: tokenizing.Encoder, settings: Settings, *, for_training: bool
) -> Data:
    """A plain text, or JSON Lines. Each rank tokenizes its share. Collective."""
    length = settings.length
    seed = settings.seed if for_training else None
    with world.together(f"read {path}"):
        is_lines = world.rank == 0 and text.is_json_lines(path)
    if not world.broadcast(is_lines):
        corpus = Corpus(
            world, text.read_share(world, path, encoder.tokenizer.backend, encoder.vocabulary), length, seed
        )
        _check_length(path, corpus, settings.batch if for_training else 1, length)
        return Data(corpus, {"data": corpus.digest()})
    found = tokenizing.read(world, path, encoder, length, settings.ignore_keys)
    corpus = Corpus(world, found.ids, length, seed, found.counted, found.lengths)
    left_out = _report(world, path, found.left_out, f"longer than --length {length}, and left out")
    cut = _report(world, path, found.cut, f"longer than --length {length}, and cut into pieces")
    if not corpus.rows:
        cause = f"all {left_out:,} are longer than --length {length}" if left_out else "it is empty"
        raise hp.InputError(f"{path} has no example to use: {cause}")
    if world.rank == 0:
        filled = corpus.tokens / (corpus.rows * length)
        say(f"{path}: {corpus.examples:,} examples, packed into {corpus.rows:,} rows that are {filled:.0%} full")
    date = {"date": encoder.date.isoformat()} if encoder.reads_date else {}
    return Data(corpus, {"data": corpus.digest(), **date}, left_out + cut)


def read_as_first_release(world: hp.World, path: Path, source: Path, config: Config, settings: Settings) -> Data:
    """The tokens that release 0.1.0 took, for a run that it began: any file as text, by tokenizer.json as it stands."""
    ids = np.zeros(0, np.int32)
    with world.together(f"read {path}"):
        if world.rank == 0:
            ids = text.read(path, pretrained.read_tokenizer(source), config.vocab_size, checks=False)
    corpus = Corpus(world, ids, settings.length, settings.seed)
    _check_length(path, corpus, settings.batch, settings.length)
    return Data(corpus, {"text": world.broadcast(hashlib.sha256(ids.data).hexdigest()[:16])})


def _check_length(path: Path, corpus: Corpus, rows: int, length: int) -> None:
    if corpus.rows < rows:
        what = f"one batch takes {rows:,} x {length:,}" if rows > 1 else f"one row takes {length:,}"
        raise hp.InputError(f"{path} is too short: it has {corpus.tokens:,} tokens, and {what}")


def _report(world: hp.World, path: Path, lines: list[int], what: str) -> int:
    """Say how many examples on all ranks are `what`, and name the first. Returns their number."""
    count = int(world.sum(len(lines)))
    first = world.gather(lines[:_LINES_NAMED])
    if count and first:
        named = ", ".join([str(line) for theirs in first for line in theirs][:_LINES_NAMED])
        subject, place = ("example is", "line") if count == 1 else ("examples are", "lines")
        say(f"warning: {path}: {count:,} {subject} {what}: {place} {named}{', ...' * (count > _LINES_NAMED)}")
    return count
