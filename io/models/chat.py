"""Render a model's chat template, and find the assistant's words in the result.

A template is a program from the hub, so it runs in Jinja's sandbox, and sees only JSON data.
"""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hpcpar.core.errors import InputError, missing_extra

try:
    import jinja2.ext
    import jinja2.sandbox
except ImportError as error:
    raise missing_extra(str(error.name), "all") from error

Message = Mapping[str, Any]
Span = tuple[int, int]
"""A range of characters."""

_MARK = "\ufdd0"
"""A noncharacter, which Unicode sets aside for a program's own use."""


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which some templates say what the assistant writes. It goes between two marks."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_between_marks"), [], [], body)

    def _between_marks(self, caller: Callable[[], str]) -> str:
        return f"{_MARK}{caller()}{_MARK}"


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter would escape for HTML."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


class ChatTemplate:
    """The template with this `source`, with transformers' settings. It is told the `special` tokens and the `date`."""

    def __init__(self, source: str | None, special: Mapping[str, str], date: datetime.date) -> None:
        if not source:
            raise InputError(
                "the model has no chat template; take an instruction-tuned one, or add chat_template.jinja"
            )
        extensions: list[Any] = [jinja2.ext.loopcontrols, _Generation]
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda form: date.strftime(form), **special}
        try:
            self._template = sandbox.from_string(source, names)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the model's chat template is damaged, in its line {error.lineno}: {error}") from error

    def _render(self, messages: Sequence[Message], tools: Any, *, opens_answer: bool = False) -> str:
        try:
            return self._template.render(
                messages=list(messages), tools=tools, documents=None, add_generation_prompt=opens_answer
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(f"the model's chat template fails: {error}") from error

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> str:
        """The text after which the assistant answers."""
        return self._render(messages, tools, opens_answer=True).replace(_MARK, "")

    def with_answers(self, messages: Sequence[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """A whole chat's text, and the span of each of the assistant's turns, with what closes it."""
        if _MARK in json.dumps([messages, tools], ensure_ascii=False):
            raise InputError("it holds the noncharacter U+FDD0")
        parts = self._render(messages, tools).split(_MARK)
        text = "".join(parts)
        if len(parts) > 1:
            ends = [len("".join(parts[: n + 1])) for n in range(len(parts) - 1)]
            return text, list(zip(ends[::2], ends[1::2], strict=True))
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        return text, [self._turn(messages, tools, text, n) for n in turns]

    def _turn(self, messages: Sequence[Message], tools: Any, text: str, n: int) -> Span:
        """From the end of its prompt to the end of the chat so far.

        Some templates, such as Qwen3's, rewrite earlier turns as the chat goes on. Then the turn is found as the place
        where a mark lands that is put in place of its content.
        """
        prompt = self.prompt(messages[:n], tools) if n else None
        so_far = self._render(messages[: n + 1], tools)
        start = len(prompt) if prompt is not None and text.startswith(prompt) else None
        stop = len(so_far) if text.startswith(so_far) else None
        if start is None or stop is None:
            marked = [*messages[:n], {**messages[n], "content": _MARK}, *messages[n + 1 :]]
            before, found, after = self._render(marked, tools).partition(_MARK)
            if not (found and text.endswith(after)):
                raise InputError(f"message {n + 1} cannot be found in what the model's chat template makes of it")
            closing = self._render(marked[: n + 1], tools).partition(_MARK)[2]
            start = len(os.path.commonprefix([before, text])) if start is None else start  # noqa: RUF071
            stop = len(text) - len(after) + len(os.path.commonprefix([after, closing]))  # noqa: RUF071
        return start, stop
