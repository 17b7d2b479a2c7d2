"""Examples in JSON Lines: texts, prompts with completions, and chats. Each rank reads its share of the lines."""

from __future__ import annotations

import codecs
import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hpcpar.core.agreement import Ranks, communicator, together
from hpcpar.core.errors import InputError
from hpcpar.io.tabular.scanning import blocks
from hpcpar.io.tabular.text import MOST_BYTES, refuse_larger

LABELS = frozenset({"id", "idx", "index", "uuid", "prompt_id", "source", "url", "category", "meta", "metadata"})
"""Keys that say where an example comes from, and are not trained on."""
_FORMS = {"text"}, {"prompt", "completion"}, {"messages"}, {"messages", "tools"}, {"prompt", "completion", "tools"}
_PROMPT_FORMS = {"prompt"}, {"messages"}, {"messages", "tools"}
_ROLES = "system", "user", "assistant", "tool"
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"}


class Example(NamedTuple):
    """A line's `prompt`, which is given, and its `completion`, which is learned: both texts, or both messages."""

    line: int
    prompt: Any
    completion: Any
    tools: Any = None


def share_of_lines(comm: Ranks, path: Path) -> Iterator[tuple[int, bytes]]:
    """This rank's lines that are not blank, with their numbers. The call is collective; iterating is not."""
    comm = communicator(comm)
    with together(comm, f"read {path}"):
        refuse_larger(path, MOST_BYTES)
        if not path.is_file():
            raise InputError(f"{path} is no regular file; save its lines in one, as they are read twice")
        span = [path.stat().st_size * rank // comm.size for rank in (comm.rank, comm.rank + 1)]
        count = sum(len(block.splitlines()) for _, block in blocks(path, *span))
    first = 1 + (comm.exscan(count) or 0)
    lines = (line.removeprefix(codecs.BOM_UTF8) for _, block in blocks(path, *span) for line in block.splitlines())
    return ((number, line) for number, line in enumerate(lines, first) if line.strip())


def parse(number: int, line: bytes, ignored: Collection[str] = (), *, is_prompt: bool = False) -> Example:
    """The example on a line, without the keys that are `ignored`. If it `is_prompt`, it has no completion."""
    found = _keys(_json(line), "a line")
    record = {key: value for key, value in found.items() if key not in LABELS and key not in ignored}
    if set(record) not in (forms := _PROMPT_FORMS if is_prompt else _FORMS):
        wanted = "`prompt` or `messages`" if is_prompt else "`text`, or `prompt` and `completion`, or `messages`"
        others = min((record.keys() - form for form in forms if form <= record.keys()), key=len, default=None)
        has = ", ".join(record) or "nothing but labels or nulls"
        raise InputError(f"it has {has:.200}, and needs {wanted}{_cure(others) if others else ''}")

    def messages(key: str) -> list[dict[str, Any]]:
        return checked_messages(record[key], ignored)

    if is_prompt:
        prompt = messages("messages") if "messages" in record else _text(record, "prompt")
        return Example(number, prompt, None, record.get("tools"))
    if "messages" in record:
        return Example(number, [], messages("messages"), record.get("tools"))
    if "text" in record:
        return Example(number, None, _text(record, "text"))
    if isinstance(record["prompt"], list) or "tools" in record:
        return Example(number, messages("prompt"), messages("completion"), record.get("tools"))
    return Example(number, _text(record, "prompt"), _text(record, "completion"))


def _cure(unknown: Collection[str]) -> str:
    return f"; to leave out the others, give --ignore-keys {','.join(sorted(unknown)):.200}"


def decoded(line: bytes) -> str:
    """A line's characters."""
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in line:
            return line.decode()
    raise InputError("it is binary, or in another encoding than UTF-8; save the file as UTF-8")


def _json(line: bytes) -> Any:
    try:
        found = json.loads(decoded(line), object_pairs_hook=_without_repeats)
        json.dumps(found, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("it holds half of a surrogate pair, which is no character") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"it is no JSON: {error.msg}, at column {error.colno}. JSON Lines have one whole object on each line"
        ) from None
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise InputError(f"an object has a key twice: {', '.join(key for key, _ in pairs):.200}")
    return found


def _keys(found: Any, what: str) -> dict[str, Any]:
    """An object's keys in lower case. Those that are null count as absent, as tables export them."""
    if not isinstance(found, dict):
        raise InputError(f"{what} must be one JSON object, not {json.dumps(found):.40}")
    return _without_repeats([(key.strip().lower(), value) for key, value in found.items() if value is not None])


def _text(record: dict[str, Any], key: str) -> str:
    if not isinstance(text := record[key], str):
        raise InputError(f"its {key} must be a string, not {json.dumps(text):.40}")
    return text


def checked_messages(found: Any, ignored: Collection[str] = ()) -> list[dict[str, Any]]:
    """A copy of a chat, with its keys and roles in lower case, and without the keys that are `ignored`."""
    if not (isinstance(found, list) and found):
        raise InputError(f"messages must be a list of objects with role and content, not {json.dumps(found):.40}")
    messages = [{k: v for k, v in _keys(item, "a message").items() if k not in ignored} for item in found]
    for n, message in enumerate(messages, 1):
        if "tool_calls" in message:
            message.setdefault("content", "")
        if not {"role", "content"} <= message.keys() <= _MESSAGE_KEYS:
            others = ", ".join(sorted(_MESSAGE_KEYS - {"role", "content"}))
            cure = _cure(message.keys() - _MESSAGE_KEYS) if {"role", "content"} <= message.keys() else ""
            raise InputError(
                f"message {n} has {', '.join(message):.200}; it needs role and content, and may have {others}{cure}"
            )
        _text(message, "content")
        message["role"] = _text(message, "role").strip().lower()
        if message["role"] not in _ROLES:
            raise InputError(f"message {n} has the role {message['role']!r:.40}; there are {', '.join(_ROLES)}")
    return messages
