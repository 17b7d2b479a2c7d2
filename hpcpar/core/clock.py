"""Where this rank's time goes. It lives at the bottom so that every layer can report to it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

Event = tuple[str, str, float, float]
"""A kind, a name, and the start and length in seconds."""

MOST_EVENTS = 200_000

seconds: defaultdict[str, float] = defaultdict(float)
"""The main thread's time so far, by kind. Within nested spans, the outermost counts."""
events: list[Event] | None = None
"""Every span, while a profile is being taken. Spans on hot paths are not even opened otherwise."""

on_compiling: Callable[[], None] | None = None
"""If set, it is called once: when code is first found missing from the cache."""

_depth = 0


@contextlib.contextmanager
def span(kind: str, name: str) -> Iterator[None]:
    """Count a block, or a function that this decorates, as "file", "wait", "compute" or "compile"."""
    global _depth
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    begun = time.perf_counter()
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        length = time.perf_counter() - begun
        if not _depth:
            seconds[kind] += length
        if events is not None and len(events) < MOST_EVENTS:
            events.append((kind, name, begun, length))


def working_time() -> float:
    """A clock that stands still while files are read or written, and while kernels are compiled."""
    return time.perf_counter() - seconds["file"] - seconds["compile"]


def note_compiling() -> None:
    """Code is missing from the cache."""
    global on_compiling
    if announce := on_compiling:
        on_compiling = None
        announce()
