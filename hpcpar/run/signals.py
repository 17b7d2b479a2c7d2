"""Note a request to stop, for the loop to act on between steps."""

from __future__ import annotations

import atexit
import signal
import threading
from typing import Any

STOPPING = (signal.SIGUSR1, signal.SIGTERM)

received = 0
"""The number of the last signal that has not been acted on, or 0."""


def _note(number: int, _: Any) -> None:
    global received
    received = number


def listen(numbers: tuple[signal.Signals, ...] = STOPPING) -> dict[signal.Signals, Any]:
    """Catch the signals, and return the handlers that this replaces. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, _note) for number in numbers}


def restore(handlers: dict[signal.Signals, Any]) -> None:
    """Undo `listen`."""
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def acted_on() -> None:
    """The run has stopped. SLURM repeats its signal, which must not change the exit status as Python shuts down."""
    global received
    received = 0
    atexit.register(restore, dict.fromkeys(STOPPING, signal.SIG_IGN))
