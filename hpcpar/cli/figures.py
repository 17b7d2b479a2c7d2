"""The frame of a solver's picture."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcpar.core.errors import say
from hpcpar.core.garbage import collected_rarely
from hpcpar.io.parallel.atomic import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURES = ".png", ".gif"
_PNG = {"compress_level": 2}
"""The default, 6, takes several times as long, for files that are a fifth smaller."""

is_drawing = contextvars.ContextVar("is_drawing", default=True)


@contextlib.contextmanager
def no_pictures(is_off: bool = True) -> Iterator[None]:
    """Within it, solvers draw nothing, unless `is_off` is false. It is the same on all ranks. Not collective."""
    token = is_drawing.set(is_drawing.get() and not is_off)
    try:
        yield
    finally:
        is_drawing.reset(token)


def draws(path: Path) -> bool:
    """Whether the picture at `path` is wanted. If not, an earlier run's is removed. Not collective."""
    if not is_drawing.get():
        with contextlib.suppress(OSError):
            path.unlink()
    return is_drawing.get()


@contextlib.contextmanager
def figure(path: Path, size: tuple[float, float] = (8, 4.5), *, dpi: float = 110) -> Iterator[Figure]:
    """A Matplotlib figure of `size` inches, which is saved as `path` at `dpi` if the block succeeds. Not collective.

    A picture is not worth a run's results, so a failure to draw or save it is only a warning. To save the time of the
    block too under `--no-picture`, ask `draws` first.
    """
    with collected_rarely():
        from matplotlib.figure import Figure

        try:
            yield (made := Figure(size, layout="constrained"))
            if draws(path):
                options: Any = {"pil_kwargs": _PNG} if path.suffix == ".png" else {}
                with replacing(path) as partial:
                    made.savefig(partial, dpi=dpi, **options)
        except Exception as error:
            say(f"warning: {path} could not be drawn: {error!r}")
            with contextlib.suppress(OSError):
                path.unlink()  # an earlier run's
