"""Write one file from pieces that the ranks have made."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hpcpar.io.together import replacing, together

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def write(comm: Intracomm, path: Path, *sections: Iterable[bytes]) -> None:
    """Each section in turn, and in each the ranks' pieces in their order. Collective.

    Ranks make their pieces side by side, and rank 0 writes them one at a time. A failed write replaces nothing.
    """

    def pieces() -> Iterator[bytes]:
        for section in sections:
            if comm.rank:
                for piece in [*section, None]:
                    comm.ssend(piece, 0)
            else:
                yield from section
                for source in range(1, comm.size):
                    while (piece := comm.recv(source=source)) is not None:
                        yield piece

    coming = pieces()
    with together(comm, f"write {path}"):
        try:
            if comm.rank == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial, partial.open("wb") as file:
                    file.writelines(coming)
        finally:
            for _ in coming:  # the others send here; after a failure, rank 0 must still hear them out
                pass
