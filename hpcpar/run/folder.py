"""A run's folder of checkpoints. Only rank 0 touches it through this module."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from hpcpar.core.errors import say as say
from hpcpar.io.parallel.atomic import replacing

KEPT = 2


class Folder:
    """`directory`/checkpoints."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "checkpoints"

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

    def reject(self, first: int) -> int | None:
        """Rename the checkpoints from the step `first` on. Returns the step of the newest other one."""
        for path in self.checkpoints():
            if (step := int(path.stem.removeprefix("step-"))) < first:
                return step
            path.replace(path.with_suffix(".rejected"))
        return None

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
