"""Continue prompts, or answer chats."""

from __future__ import annotations

import datetime
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

import hpcpar as hp
from hpcpar import cli
from hpcpar.core import clock
from hpcpar.core.errors import say
from hpcpar.io.models import examples, pretrained
from hpcpar.solvers.llm import text
from hpcpar.solvers.llm.config import Config
from hpcpar.solvers.llm.decoder import Decoder
from hpcpar.solvers.llm.sampling import Sampling
from hpcpar.solvers.llm.tokenizing import Encoder

Prompt = str | Sequence[dict[str, Any]] | examples.Example


class Generated(NamedTuple):
    """The new ids, the one that ends the text included; their text; and the seconds that they took."""

    tokens: list[int]
    text: str
    seconds: float


class Options(TypedDict, total=False):
    """The keywords of `generate`."""

    tp: int
    chat: bool
    system: str | None
    temperature: float | None
    top_p: float | None
    seed: int | None


class Generator:
    """A model that is ready to continue these `prompts` by at most so many `tokens`. All its calls are collective."""

    def __init__(
        self, world: hp.World, model: Any, prompts: Sequence[Prompt], tokens: int, **options: Unpack[Options]
    ) -> None:
        if unknown := options.keys() - Options.__annotations__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        tp = options.get("tp", 1)
        seed = options.get("seed")
        if tokens < 1 or (seed or 0) < 0:
            raise hp.InputError(f"--tokens must be at least 1, not {tokens}" if tokens < 1 else "--seed is negative")
        if tp < 1 or world.size % tp:
            raise hp.InputError(f"--tp {tp} must divide the number of ranks, {world.size}")
        top_p = options.get("top_p")
        temperature = options.get("temperature")
        self._sampling = Sampling(
            float(top_p is not None) if temperature is None else temperature, 1 if top_p is None else top_p
        )
        self._seed = world.broadcast(secrets.randbelow(1 << 31)) if seed is None else seed
        if seed is None and self._sampling.temperature and world.rank == 0:
            say(f"sampling with --seed {self._seed}")
        self._world = world
        self._tokens = tokens
        source = pretrained.locate(world, model, weights=False)
        date = world.broadcast(datetime.date.today())
        with world.together(f"read {source}"):
            config = Config.read(source)
            config.check_tensor_parallelism(tp)
            encoder = Encoder(source, config.vocab_size, date)
            self._prompts = [_encoded(encoder, prompt, options) for prompt in prompts]
            config.check_generation(max(map(len, self._prompts), default=0) + tokens - 1)
            if world.rank == 0:
                config.warn_of_unknown_keys()
            defaults = pretrained.read_json(path) if (path := source / "generation_config.json").exists() else {}
        self._tokenizer = encoder.tokenizer.backend
        ends_text = np.array(defaults.get("eos_token_id", config.eos_token_id), object).ravel().tolist()
        ends_turn = [*ends_text, encoder.tokenizer.eos_id]
        self._eos_ids = [ends_text if isinstance(_example(p, options).prompt, str) else ends_turn for p in prompts]
        self._decoder = Decoder(world, config, pretrained.locate(world, model, weights=True), tp)

    def run(self, numbers: Sequence[int], each_step: Callable[[list[list[int]]], None]) -> list[Generated]:
        """The prompts with these `numbers`, as one batch. Each has random numbers of its own."""
        generators = [np.random.default_rng([self._seed, n]) for n in numbers]
        new: list[list[int]] = [[] for _ in numbers]
        chosen: list[int] = []
        begun = clock.working_time()
        while running := [row for row, ids in enumerate(new) if not self._has_ended(numbers[row], ids)]:
            if chosen:
                logits = self._decoder.decode_batch(chosen)
            else:
                logits = self._decoder.prefill_batch([self._prompts[n] for n in numbers])
            chosen = self._sampling.choose(self._world, logits, generators)
            for row in running:
                new[row].append(chosen[row])
            each_step(new)
        return [Generated(ids, self.text_of(ids), clock.working_time() - begun) for ids in new]

    def _has_ended(self, number: int, ids: list[int]) -> bool:
        return len(ids) == self._tokens or (bool(ids) and ids[-1] in self._eos_ids[number])

    def text_of(self, ids: list[int]) -> str:
        """Without special tokens."""
        return str(self._tokenizer.decode(ids))

    def by_length(self) -> list[int]:
        """The prompts' numbers, in an order in which neighbors need little padding."""
        return sorted(range(len(self._prompts)), key=lambda n: len(self._prompts[n]))


def _example(prompt: Prompt, options: Options) -> examples.Example:
    """With messages in place of a text that is to be a chat, and with the system's first."""
    example = prompt if isinstance(prompt, examples.Example) else examples.Example(0, prompt, None)
    given = example.prompt
    if isinstance(given, str):
        given = os.fsencode(given).decode(errors="replace")
        if not (options.get("chat") or options.get("system")):
            return example._replace(prompt=given)
        if not given.strip():
            raise hp.InputError("the prompt is empty")
        given = [{"role": "user", "content": given}]
    messages = examples.checked_messages(list(given))
    if (system := options.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return example._replace(prompt=messages)


def _encoded(encoder: Encoder, prompt: Prompt, options: Options) -> text.Ids:
    try:
        if not len(ids := encoder.prompt(_example(prompt, options))):
            raise hp.InputError("the prompt is empty")
    except hp.InputError as error:
        if isinstance(prompt, examples.Example):
            raise hp.InputError(f"the prompt in line {prompt.line}: {error}") from error
        raise
    return ids


def read_prompts(world: hp.World, path: Path, ignored: Sequence[str] = ()) -> list[examples.Example]:
    """Those of a file: one on each line, or JSON Lines with `prompt` or `messages`. Collective."""
    alone = world.split(world.rank)
    prompts = []
    with world.together(f"read {path}"):
        is_lines = world.rank == 0 and text.is_json_lines(path)
        for number, line in examples.share_of_lines(alone, path) if world.rank == 0 else []:
            try:
                plain = examples.Example(number, examples.decoded(line), None)
                prompts.append(examples.parse(number, line, ignored, is_prompt=True) if is_lines else plain)
            except hp.InputError as error:
                raise hp.InputError(f"{path}, line {number}: {error}") from error
        if world.rank == 0 and not prompts:
            raise hp.InputError(f"{path} has no prompts")
    return world.broadcast(prompts)


def generate(
    model: str | os.PathLike[str],
    prompt: Prompt,
    tokens: int,
    *,
    world: hp.World | None = None,
    stream: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> Generated:
    """What `hpcpar generate` does: append a token, again and again. Collective.

    Args:
        model: a folder, or a name on the Hugging Face hub.
        prompt: a text; or messages, with `role` and `content`, for the model's chat template.
        tokens: the most new tokens. An end-of-sequence token stops it sooner.
        world: all ranks; by default `hp.init()`. Those that `tp` leaves over split the KV cache.
        stream: if given, it is called with each new piece of the text, on every rank.
        options: `tp`, the ranks that split the weights. `chat`, whether a text is a user's message, and `system`, the
            one before it. `temperature`, `top_p` and `seed`, with either of the first two of which tokens are sampled.
    """
    world = world or hp.init()
    generator = Generator(world, model, [prompt], tokens, **options)
    shown = 0

    def show_more(so_far: str) -> None:
        nonlocal shown
        if stream and len(so_far) > shown:
            stream(so_far[shown:])
            shown = len(so_far)

    with cli.progress(world, "generate", tokens, quiet=stream is not None) as show:

        def each_step(new: list[list[int]]) -> None:
            show(len(new[0]), f"token {len(new[0])}")
            if stream:  # a character's last bytes may be in the next token
                show_more(generator.text_of(new[0]).rstrip("\ufffd"))

        (result,) = generator.run([0], each_step)
    show_more(result.text)
    return result


def generate_batch(
    model: str | os.PathLike[str],
    prompts: Sequence[Prompt],
    tokens: int,
    *,
    batch: int = 16,
    world: hp.World | None = None,
    **options: Unpack[Options],
) -> list[Generated]:
    """As `generate` for each of the `prompts`, `batch` at a time. A batch's seconds are shared out. Collective."""
    world = world or hp.init()
    if batch < 1 or isinstance(prompts, str):
        raise hp.InputError("it takes a list of prompts, and a --batch of at least 1")
    generator = Generator(world, model, prompts, tokens, **options)
    order = generator.by_length()
    found = {}
    with cli.progress(world, "generate", len(prompts)) as show:
        for start in range(0, len(order), batch):
            numbers = order[start : start + batch]
            for n, result in zip(numbers, generator.run(numbers, lambda _: None), strict=True):
                found[n] = result._replace(seconds=result.seconds / len(numbers))
            show(len(found), f"prompt {len(found)}")
    return [found[n] for n in range(len(prompts))]
