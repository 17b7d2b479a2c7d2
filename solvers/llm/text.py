"""From a plain text to its tokens."""

from __future__ import annotations

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

import hpcpar as hp
from hpcpar.io.tabular.text import open_text, refuse_larger

Ids = NDArray[np.int32]

LARGEST = 1 << 30
"""The bytes of a text."""
_PIECE = 1 << 20
"""The characters that are tokenized at once, which takes over a hundred bytes for each."""
_LAST_WORD_END = re.compile(r"(?s).*\S(?=\s)")

_SEAMS = [re.compile(rb"(?<=[!-~]) (?=[!-~])"), re.compile(rb"(?<=\n)\S"), re.compile(rb"[^\x80-\xbf\n]")]
"""Where a piece may begin, the best first: at a space between words, at a line, or at any character."""
_SEAM_SEARCH = 1 << 16

_LINES_SUFFIXES = ".jsonl", ".ndjson"
_DATA_SUFFIXES = {
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
    ".xlsx": "a spreadsheet",
    ".yaml": "YAML",
    ".yml": "YAML",
}
_JSON = re.compile(
    r"""
      [\s\[]* \{ \s* ["'] [^"'\n]* ["'] \s* :        # an object's first key, also as Python prints it
    | \s* \[ [\s\[]* " (?: [^"\\\n] | \\. )* " \s* ,    # an array of strings
    """,
    re.VERBOSE,
)
_COLUMNS = {"text", "prompt", "completion", "messages", "conversations", "role", "instruction", "response", "question"}
_HEADER_LINES = 5
"""A table's header is looked for in so many lines, as a title may stand above it."""


def encode(tokenizer: Any, text: str, vocabulary: int, *, first: bool = True) -> Ids:
    """A text's ids. The `first` part of a text gets the tokenizer's special tokens, such as BOS."""
    return checked(tokenizer.encode(text, add_special_tokens=first).ids, vocabulary)


def checked(tokens: list[int], vocabulary: int) -> Ids:
    """The tokenizer's ids, if the model has them all."""
    ids = np.array(tokens, np.int32)
    if ids.max(initial=0) >= vocabulary:
        raise hp.InputError(f"the tokenizer gives the id {ids.max()}, and the model has only {vocabulary} tokens")
    return ids


def is_json_lines(path: Path) -> bool:
    """Whether a file's name or its lines say so. `InputError` for a data set in another format."""
    if not path.is_file():  # a pipe can be read only once
        with contextlib.nullcontext() if path.is_fifo() else open_text(path):
            return False
    if path.suffix.lower() in _LINES_SUFFIXES:
        return True
    with open_text(path) as file:
        head = file.read(1 << 20)
    kind = _DATA_SUFFIXES.get(path.suffix.lower()) or _kind_of_records(head)
    if kind and "JSON" in kind and re.search(r'(?m)^\{.*\}\s*$|\A\s*\{ *"', head) and not head.lstrip().startswith("["):
        return True
    if kind:
        raise _data_set(path, kind)
    return False


def read_share(world: hp.World, path: Path, tokenizer: Any, vocabulary: int) -> Ids:
    """This rank's run of a file's tokens. The pieces that are tokenized do not depend on the ranks. Collective."""
    chunks = [np.zeros(0, np.int32)]
    is_regular = world.broadcast(path.is_file())
    with world.together(f"read {path}"):
        if is_regular:
            refuse_larger(path, LARGEST)
            pieces = -(-path.stat().st_size // _PIECE)
            with path.open("rb") as file:
                for n in range(pieces * world.rank // world.size, pieces * (world.rank + 1) // world.size):
                    chunks.append(encode(tokenizer, _piece(path, file, n), vocabulary, first=n == 0))
        elif world.rank == 0:
            chunks.append(read(path, tokenizer, vocabulary))
    return np.concatenate(chunks)


def _piece(path: Path, file: BinaryIO, number: int) -> str:
    """The characters from the first seam after a multiple of `_PIECE` bytes to the first after the next."""

    def seam(position: int) -> int:
        if position == 0:
            return 0
        file.seek(position - 1)
        near = file.read(_SEAM_SEARCH)
        found = (match.start() for pattern in _SEAMS if (match := pattern.search(near, 1)))
        return position - 1 + next(found, max(len(near), 1))

    start = seam(number * _PIECE)
    stop = seam((number + 1) * _PIECE)
    file.seek(start)
    data = file.read(stop - start)
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return io.TextIOWrapper(io.BytesIO(data), "utf-8" if number else "utf-8-sig").read()
    raise _not_text(path)


def read(path: Path, tokenizer: Any, vocabulary: int, *, checks: bool = True) -> Ids:
    """All of a file's tokens, in chunks that end where words do. Without `checks`, any file is taken as text."""
    chunks: list[Ids] = []
    rest = ""
    for more in _plain_text(path, checks):
        text = rest + more
        end = word_end.end() if len(more) == _PIECE and (word_end := _LAST_WORD_END.match(text)) else len(text)
        chunks.append(encode(tokenizer, text[:end], vocabulary, first=not chunks))
        rest = text[end:]
    return np.concatenate([*chunks, encode(tokenizer, rest, vocabulary, first=False)])


def _plain_text(path: Path, checks: bool) -> Iterator[str]:
    """A file's characters, `_PIECE` at a time."""
    total = 0
    with open_text(path, LARGEST) as file:
        file.reconfigure(errors="strict" if checks else "replace")  # type: ignore[attr-defined]
        try:
            while more := file.read(_PIECE):
                if "\0" in more:
                    raise _not_text(path)
                if checks and total == 0 and (kind := _kind_of_records(more)):
                    raise _data_set(path, kind)
                total += len(more)
                if total > LARGEST:
                    raise hp.InputError(f"{path} is endless, or longer than the {LARGEST:,} characters that it may be")
                yield more
        except UnicodeDecodeError as error:
            raise _not_text(path) from error


def _not_text(path: Path) -> hp.InputError:
    return hp.InputError(f"{path} is binary, or in another encoding than UTF-8; save it as UTF-8 text")


def _kind_of_records(head: str) -> str | None:
    """The format of a data set that begins so, whatever its file is called. Prose may quote some JSON."""
    lines = [line for line in head.split("\n") if line.strip()]
    records = sum(_JSON.match(line) is not None for line in lines)
    if _JSON.match(head) or 2 * records > len(lines):
        return "JSON"
    return "CSV" if any(map(_is_header, lines[:_HEADER_LINES])) else None


def _is_header(line: str) -> bool:
    """Whether it is two or more single words between separators, of which one is a usual column of data sets."""
    cells = {cell.strip(' "').lower() for cell in re.split("[,;\t]", line)} - {""}
    return len(cells) > 1 and bool(cells & _COLUMNS) and not any(" " in cell for cell in cells)


def _data_set(path: Path, kind: str) -> hp.InputError:
    return hp.InputError(
        f"{path} looks like a data set in {kind}. Give plain text, or a file of JSON Lines, which has one object on "
        'each line, such as {"prompt": "...", "completion": "..."}'
    )


@functools.lru_cache(2)
def order(windows: int, seed: int | None, epoch: int) -> NDArray[np.int64]:
    """The order of so many rows in an epoch."""
    return np.arange(windows) if seed is None else np.random.default_rng([seed, epoch]).permutation(windows)


def batch(tokens: Ids, step: int, rows: int, length: int, seed: int | None) -> Ids:
    """A step's (rows, length). The text starts again when it runs out, and with a seed in a new order each time."""
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    places = (divmod(n, len(windows)) for n in range(step * rows, (step + 1) * rows))
    return windows[[order(len(windows), seed, epoch)[n] for epoch, n in places]]
