"""`summary.json`, and a command's last line."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import hpcpar as hp
from hpcpar.cli.figures import PICTURES, is_drawing
from hpcpar.io.parallel.atomic import replacing
from hpcpar.run.checkpoint import AFRESH
from hpcpar.run.lock import holding


def write_summary(world: hp.World, out: Path, solve_seconds: float, **keys: Any) -> dict[str, Any]:
    """Write `out`/summary.json, and return its contents. Collective.

    It has the keys that all commands share, the slowest rank's `solve_seconds`, and the solver's own `keys`.
    """
    summary = {"version": hp.__version__, "ranks": world.size, "threads": world.threads, "device": world.device}
    summary |= {"solve_seconds": world.max(solve_seconds), **keys}
    with world.together(f"write {out / 'summary.json'}"):
        if world.rank == 0:
            out.mkdir(parents=True, exist_ok=True)
            with replacing(out / "summary.json") as partial:
                partial.write_text(json.dumps(summary, indent=2) + "\n")
    return summary


def conclude(world: hp.World, out: Path, summary: Mapping[str, Any], what: str, see: str = "overview.png") -> None:
    """Print a command's last line: `what` was done, a format over the `summary`, and the file to `see` in `out`.

    For an ensemble whose members have failed, it raises `RunError`. Not collective.
    """
    if failed := summary.get("failed"):
        raise hp.RunError(f"{len(failed)} of {summary['members']} members failed; see {out / 'members.csv'}")
    done = ("{members} members" if "members" in summary else what).format_map(summary)
    see = "summary.json" if see.endswith(PICTURES) and not is_drawing.get() else see
    world.print(f"{done} in {summary['solve_seconds']:.3g} s; see {out / see}")


def earlier_summary(
    world: hp.World, out: Path, files: Iterable[str], *, trust: bool, keep: bool = False, **expected: Any
) -> dict[str, Any] | None:
    """The summary of a run in `out` that is already finished, which is announced. Collective.

    That takes `trust`, that the folder holds this case; the `files`; and a summary with the `expected` keys.
    Any other summary is removed, unless `keep`, so that one is only ever seen beside the results that it describes.
    """
    summary = None
    path = out / "summary.json"
    with world.together(f"use {out}"):
        if world.rank == 0:
            found = _read(out)
            is_whole = all((out / f).exists() for f in files if is_drawing.get() or not f.endswith(PICTURES))
            if found and trust and is_whole and all(found.get(k) == v for k, v in expected.items()):
                summary = found
            if summary:
                print(f"hpcpar: {out} is already finished; --overwrite runs it again", file=sys.stderr, flush=True)
            elif not keep:
                path.unlink(missing_ok=True)
    return world.broadcast(summary)


def refuse_other_results(world: hp.World, out: Path, files: Iterable[str], keys: Iterable[str]) -> None:
    """`InputError` if the folder's summary lacks this command's `keys`, or its `files` beside it. Collective."""
    with world.together(f"use {out}"):
        summary = _read(out) if world.rank == 0 else {}
        has_files = all((out / f).exists() for f in files if not f.endswith(PICTURES))
        if summary and not (summary.keys() >= set(keys) and has_files):
            raise hp.InputError(f"{out} holds the results of another command or case; {AFRESH}")


@contextlib.contextmanager
def claim(world: hp.World, out: Path, is_own: Callable[[dict[str, Any]], bool], *, overwrite: bool) -> Iterator[None]:
    """Hold the folder `out` of a command that keeps no checkpoints. Collective.

    It refuses a folder with checkpoints, or with a summary that `is_own` does not accept. `overwrite` takes any folder,
    and drops its checkpoints once the block has succeeded.
    """
    with holding(world.comm, out):
        with world.together(f"use {out}"):
            if world.rank == 0 and not overwrite:
                if any(out.glob("checkpoints/step-*.h5")):
                    raise hp.InputError(f"{out} holds the run of another command; {AFRESH}")
                if (summary := _read(out)) and not is_own(summary):
                    raise hp.InputError(f"{out} holds the results of another command, input or options; {AFRESH}")
        yield
        with world.together(f"use {out}"):
            if world.rank == 0 and overwrite:
                for path in [*out.glob("checkpoints/step-*.h5"), *out.glob("checkpoints/case.json")]:
                    path.unlink()


def _read(out: Path) -> dict[str, Any]:
    """The folder's summary; empty if there is none."""
    with contextlib.suppress(FileNotFoundError, TypeError, ValueError):
        return dict(json.loads((out / "summary.json").read_bytes()))
    return {}
