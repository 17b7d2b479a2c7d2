"""From examples in JSON Lines to tokens, and which of those count in the loss."""

from __future__ import annotations

import datetime
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hpcpar as hp
from hpcpar.io.models import examples
from hpcpar.io.models.chat import ChatTemplate
from hpcpar.io.models.tokenizer import Tokenizer
from hpcpar.solvers.llm import text


class Tokenized(NamedTuple):
    """One rank's examples end to end: the ids, whether each counts, the examples' lengths, and the too long lines."""

    ids: text.Ids
    counted: Any
    lengths: Any
    left_out: list[int]
    cut: list[int]


class Encoder:
    """The tokenizer and the chat template of the model in `folder`, which has so many words, on that `date`."""

    def __init__(self, folder: Path, vocabulary: int, date: datetime.date) -> None:
        self.tokenizer = Tokenizer(folder)
        self.vocabulary = vocabulary
        self.date = date

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer.chat_template, self.tokenizer.special, self.date)

    @property
    def reads_date(self) -> bool:
        """Whether chats get other tokens on another day."""
        return "strftime_now" in (self.tokenizer.chat_template or "")

    def prompt(self, example: examples.Example) -> text.Ids:
        """The ids after which the model is to go on."""
        is_text = isinstance(example.prompt, str)
        whole = example.prompt if is_text else self._template.prompt(example.prompt, example.tools)
        return text.encode(self.tokenizer.backend, whole, self.vocabulary, first=is_text)

    def example(self, example: examples.Example) -> tuple[text.Ids, Any]:
        """Its ids, and which count. A text ends with EOS, so that the model learns to stop. A chat closes itself."""
        is_text = isinstance(example.completion, str)
        if is_text:
            whole = (example.prompt or "") + example.completion
            answers = [(len(example.prompt or ""), len(whole))]
        else:
            whole, answers = self._template.with_answers([*example.prompt, *example.completion], example.tools)
            answers = answers[sum(message["role"] == "assistant" for message in example.prompt) :]
            if not answers:
                raise hp.InputError("it has no message of the assistant, so there is nothing to learn")
        encoding = self.tokenizer.backend.encode(whole, add_special_tokens=is_text)
        ids = text.checked(encoding.ids, self.vocabulary)
        ends = np.array([end for _, end in encoding.offsets], int)
        counted = np.any([(start < ends) & (ends <= stop) for start, stop in answers], axis=0)
        if is_text:
            counted = np.logical_or.accumulate(counted)  # the tokenizer's own EOS has no characters
            if (eos := self.tokenizer.eos_id) is not None and eos not in ids[-1:]:
                ids = np.append(ids, text.checked([eos], self.vocabulary))
                counted = np.append(counted, True)
        counted[:1] = False  # nothing predicts it
        if not counted.any():
            raise hp.InputError("it has no token to predict")
        return ids, counted


def read(world: hp.World, path: Path, encoder: Encoder, length: int, ignored: Any) -> Tokenized:
    """This rank's share of a file. A text of over `length` tokens is cut; any other such example is left out."""
    lines = examples.share_of_lines(world, path)
    pieces = [(np.zeros(0, np.int32), np.zeros(0, bool))]
    left_out = []
    cut = []
    with world.together(f"read {path}"):
        for number, line in lines:
            try:
                example = examples.parse(number, line, ignored)
                ids, counted = encoder.example(example)
            except hp.InputError as error:
                raise hp.InputError(f"{path}, line {number}: {error}") from error
            if len(ids) <= length:
                pieces.append((ids, counted))
            elif example.prompt is None:
                cut.append(number)
                for start in range(0, len(ids) - 1, length - 1):  # they overlap by one, so that each is predicted
                    piece = ids[start : start + length]
                    pieces.append((piece, np.arange(len(piece)) > 0))
            else:
                left_out.append(number)
    all_ids, all_counted = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    return Tokenized(all_ids, all_counted, np.array([len(ids) for ids, _ in pieces[1:]], np.int32), left_out, cut)
