"""`hpcpar job`."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from hpcpar.comm import library
from hpcpar.core import durations
from hpcpar.core.errors import InputError

_BODY = """
export OMP_NUM_THREADS={threads}
{library}
# A run that stops behind a checkpoint makes this file, and exits with 75.
export HPCPAR_STOP_FILE="$PWD/.hpcpar-stopped-$SLURM_JOB_ID"
rm -f "$HPCPAR_STOP_FILE"

# -K ends the step when any rank fails. It signals the slower tasks, and so can put 128 or more in place of the 75.
srun -K --mpi={plugin} --cpus-per-task={threads} {command}
status=$?
if [ "$status" -ge 128 ] && [ -e "$HPCPAR_STOP_FILE" ]; then
    status=75
fi
rm -f "$HPCPAR_STOP_FILE"

# After 75, the same command goes on.
if [ "$status" -eq 75 ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {requeues} ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""
_IGNORING_USR1 = ["sh", "-c", 'trap "" USR1; exec "$@"', "sh"]
"""SLURM signals every process of a step. A shell would die of that, and -K would then kill the ranks as they write."""


def _is_shell(program: str) -> bool:
    """Whether a program is a shell, or a script of one."""
    with contextlib.suppress(OSError), Path(program).open("rb") as file:
        return bool(
            re.fullmatch(r"(ba|da|k|z|t?c)?sh", Path(program).name) or re.match(rb"#!.*sh\b", file.readline(200))
        )
    return False


def job(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="What each rank runs.")],
    nodes: Annotated[int, typer.Option(min=1)] = 1,
    ranks: Annotated[int | None, typer.Option(min=1, help="In all. Default: one for each GPU, or node.")] = None,
    threads: Annotated[int, typer.Option(min=1, help="Cores for each rank.")] = 1,
    gpus_per_node: Annotated[int, typer.Option(min=0)] = 0,
    time: Annotated[str, typer.Option(help="The limit on each attempt, such as 2h or 02:00:00.")] = "1h",
    warning: Annotated[str, typer.Option(help="How long before the limit the run is told to stop.")] = "2min",
    requeues: Annotated[int, typer.Option(min=0, help="The most times that the job requeues itself.")] = 20,
    name: str = "hpcpar",
    partition: str | None = None,
    account: str | None = None,
) -> None:
    """Print a SLURM script that runs a command, and requeues itself until the run is done.

    Example: hpcpar job --nodes 4 --ranks 512 --time 2h -- hpcpar tsunami case.toml --out results > job.sh
    """
    minutes = int(time) if time.isdecimal() and int(time) else math.ceil(durations.seconds(time, "--time") / 60)
    notice = math.ceil(min(durations.seconds(warning, "--warning"), 15 * minutes, 65535))
    ranks = ranks or nodes * max(gpus_per_node, 1)
    if ranks < nodes:
        raise InputError(f"{ranks} ranks cannot fill {nodes} nodes")
    settings = {
        "job-name": name,
        "partition": partition,
        "account": account,
        "nodes": nodes,
        "ntasks": ranks,
        "ntasks-per-node": None if ranks % nodes else ranks // nodes,
        "cpus-per-task": threads,
        "gpus-per-node": gpus_per_node,
        "time": f"{minutes // 60:02d}:{minutes % 60:02d}:00",
    }
    for key in ("job-name", "partition", "account"):  # sbatch reads these lines by rules of its own, not the shell's
        if settings[key] and not re.fullmatch(r"[\w.,+@:-]+", str(settings[key])):
            raise InputError(f"the {key} {settings[key]!r} may hold only letters, digits and . , + @ : - _")
    lines = ["#!/bin/bash", *(f"#SBATCH --{key}={value}" for key, value in settings.items() if value)]
    lines += [f"#SBATCH --signal=USR1@{notice}", "#SBATCH --requeue", "#SBATCH --open-mode=append"]

    program = shutil.which(command[0])  # so that the job needs no activated environment
    if program is None and command[0].startswith("-"):
        raise InputError(f"the command begins with {command[0]!r}; hpcpar job's own options go before the --")
    words = [str(Path(program).absolute()) if program else command[0], *command[1:]]
    if _is_shell(words[0]):
        words = [*_IGNORING_USR1, *words]
    chosen = os.environ.get("MPI4PY_LIBMPI")
    body = _BODY.format(
        threads=threads,
        library=f"export MPI4PY_LIBMPI={shlex.quote(chosen)}\n" if chosen else "",
        plugin=library.srun_plugin(),
        command=shlex.join(words),
        requeues=requeues,
    )
    print("\n".join(lines), body, sep="\n", end="")
