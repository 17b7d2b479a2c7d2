"""A run's folder of checkpoints. Only rank 0 touches it through this module."""

from __future__ import annotations

import fcntl
import json
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any, TextIO

from hpcpar.io.errors import InputError
from hpcpar.io.together import replacing

KEPT = 2


def say(text: str) -> None:
    """Tell the user something, apart from the program's own output."""
    print(f"hpcpar: {text}", file=sys.stderr, flush=True)


class Folder:
    """`directory`/checkpoints."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "checkpoints"
        self._lock: TextIO | None = None

    def lock(self) -> None:
        """Keep other jobs out. The system holds the lock, and so drops it when this process ends in any way."""
        if self._lock:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"cannot make the folder {self.path}: {error.strerror}") from error
        file = (self.path / "lock").open("a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with file:
                file.seek(0)
                holder = file.read() or "it has just begun"
            raise InputError(
                f"another job is using {self.path.parent} ({holder}); wait, or choose another folder"
            ) from None
        except OSError as error:
            say(f"warning: {self.path} cannot be locked ({error.strerror}), so a second job would not be refused")
        self._lock = file
        os.truncate(file.fileno(), 0)
        os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        for folder in (self.path, self.path.parent):
            for leftover in folder.glob(".*.????????.partial"):
                leftover.unlink(missing_ok=True)

    def unlock(self) -> None:
        """Let other jobs in."""
        if self._lock:
            self._lock.close()
            self._lock = None

    def file(self, step: int) -> Path:
        """The name of the checkpoint after so many steps."""
        return self.path / f"step-{step:010d}.h5"

    def checkpoints(self) -> list[Path]:
        """The newest first."""
        found = [(int(m[1]), path) for path in self.path.iterdir() if (m := re.fullmatch(r"step-(\d+)\.h5", path.name))]
        return [path for _, path in sorted(found, reverse=True)]

    def prune(self, keep: int = KEPT) -> None:
        """Remove all but the newest checkpoints."""
        for path in reversed(self.checkpoints()[keep:]):
            path.unlink()

    def start_afresh(self, job: str) -> None:
        """Remove all checkpoints, and note which SLURM job did."""
        self.prune(keep=0)
        (self.path / "overwritten-by").write_text(job)

    def started_afresh_by(self) -> str | None:
        """The job that last called `start_afresh`."""
        note = self.path / "overwritten-by"
        return note.read_text() if note.exists() else None

    def case(self, default: Any) -> Any:
        """The case that the folder was made for. Checkpoints hold it too; this copy serves before the first."""
        try:
            return json.loads((self.path / "case.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return default

    def set_case(self, case: Any) -> None:
        """Record the case."""
        with replacing(self.path / "case.json") as partial:
            partial.write_text(json.dumps(case, indent=2) + "\n")
