"""`summary.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import hpcpar as hp
from hpcpar.io.together import replacing, together


def write_summary(world: hp.World, out: Path, solve_seconds: float, **keys: Any) -> dict[str, Any]:
    """Write the keys that all commands share, then the solver's own, and return them. Collective."""
    summary = {"version": hp.__version__, "ranks": world.size, "threads": world.threads, "device": world.device}
    summary |= {"solve_seconds": world.max(solve_seconds), **keys}
    with together(world.comm, f"write {out / 'summary.json'}"):
        if world.rank == 0:
            with replacing(out / "summary.json") as partial:
                partial.write_text(json.dumps(summary, indent=2) + "\n")
    return summary
