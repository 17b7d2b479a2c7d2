"""From a text to batches of tokens."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hpcpar as hp
from hpcpar.io.text import open_text

Ids = NDArray[np.int32]

LARGEST = 1 << 30
"""The bytes of a text. Every rank holds its tokens."""
_PIECE = 1 << 20
"""The characters that are tokenized at once, which takes over a hundred bytes for each."""
_SEAM = re.compile(r"(?s).*\S(?=\s)")


def encode(tokenizer: Any, text: str, vocabulary: int, *, first: bool = True) -> Ids:
    """With the tokenizer's own marks, such as that of a text's beginning, if this is the `first` of it."""
    ids = np.array(tokenizer.encode(text, add_special_tokens=first).ids, np.int32)
    if ids.max(initial=0) >= vocabulary:
        raise hp.InputError(f"the tokenizer gives the id {ids.max()}, and the model has only {vocabulary} tokens")
    return ids


def read(path: Path, tokenizer: Any, vocabulary: int) -> Ids:
    """A file's tokens. A long one is tokenized in pieces, which end where words do."""
    pieces: list[Ids] = []
    with open_text(path, LARGEST) as file:
        rest, total = "", 0
        while more := file.read(_PIECE):
            if "\0" in more or (total := total + len(more)) > LARGEST:
                raise hp.InputError(f"{path} is binary, or UTF-16, or endless; save it as UTF-8 text")
            text = rest + more
            end = seam.end() if len(more) == _PIECE and (seam := _SEAM.match(text)) else len(text)
            pieces.append(encode(tokenizer, text[:end], vocabulary, first=not pieces))
            rest = text[end:]
    return np.concatenate([*pieces, encode(tokenizer, rest, vocabulary, first=False)])


@functools.lru_cache(2)
def _order(windows: int, seed: int | None, epoch: int) -> NDArray[np.int64]:
    return np.arange(windows) if seed is None else np.random.default_rng([seed, epoch]).permutation(windows)


def batch(tokens: Ids, step: int, rows: int, length: int, seed: int | None) -> Ids:
    """A step's (rows, length). The text starts again when it runs out, and with a seed in a new order each time."""
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    places = (divmod(n, len(windows)) for n in range(step * rows, (step + 1) * rows))
    return windows[[_order(len(windows), seed, epoch)[n] for epoch, n in places]]
