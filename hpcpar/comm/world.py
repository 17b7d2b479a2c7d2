"""The World: a group of ranks, their device, and the collective calls on them."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from hpcpar.comm import graphs, library, reductions
from hpcpar.comm.agreement import agreed, require_equal
from hpcpar.comm.identity import Registry
from hpcpar.comm.shuffle import Shuffle, check_numeric
from hpcpar.compiler import arguments
from hpcpar.compiler.kernel import Kernel
from hpcpar.core import clock
from hpcpar.core.agreement import together
from hpcpar.core.errors import ArgumentError, InputError
from hpcpar.device.base import Device

if TYPE_CHECKING:
    from hpcpar.comm.monitored import MonitoredComm

T = TypeVar("T")


class World:
    """The ranks that work on one problem, each running the same program (SPMD); made by `hp.init`.

    Attributes:
        rank, size: as in MPI.
        comm: an mpi4py communicator.
        device: "cpu" or "gpu".
        xp: NumPy or CuPy, to match.
        threads: the number that this rank's kernels run on.
        memory: the bytes on its device that this rank can count on.
    """

    def __init__(self, comm: MonitoredComm, backend: Device) -> None:
        self.comm = comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.device = backend.name
        self.xp = backend.xp
        self.threads = backend.threads
        self.memory = backend.memory
        self._backend = backend
        self._channel = comm.Dup()  # the library's own messages, which must never match the user's
        comm.allreduce(0)  # mpi4py's first one holds the GIL, and so must not be one that the watchdog has to end
        self._parts: dict[tuple[int, ...], World] = {}
        self._fields = Registry()
        self._launches = backend.launch_cache()
        self._exchange_numbers = itertools.count(1)

    def __repr__(self) -> str:
        return f"World(rank {self.rank} of {self.size}, {self.device})"

    def print(self, *values: Any, **options: Any) -> None:
        """Python's `print` of `values` with its `options`, on rank 0 only, and flushed. Not collective."""
        if self.rank == 0:
            options.setdefault("flush", True)
            print(*values, **options)

    def to_host(self, array: Any) -> np.ndarray[Any, Any]:
        """An `array` of either device as a NumPy array, copied only from a GPU. Not collective."""
        return self._backend.to_host(array)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> Any:
        """A new array of `shape` and `dtype` on the device, aligned to a cache line for vectors. Not collective."""
        return self._backend.zeros(tuple(map(int, np.atleast_1d(shape))), dtype)

    def apply(self, kernel: Kernel, count: int, *args: Any, cost: float = 10) -> None:
        """Run `kernel(i, *args)` for each `i` in `range(count)`, in any order, on the device. Not collective.

        No item may touch what another writes, except through `atomic_add`. If the widest real array is float32, so is
        all real arithmetic. `cost` is an item's time in nanoseconds, roughly; it decides how many threads to wake.
        """
        found = self._launches and self._launches.find(kernel, args)
        if not found:
            arguments.check_call(kernel, 1, len(args))
        if count <= 0:
            return
        try:
            launch = found[0] if found else self._bind(kernel, args)
            if clock.events is not None:
                launch = clock.span("compute", kernel.py_func.__name__)(launch)
            launch(self._backend.tile_items(int(count), cost))
        except Exception:
            arguments.check_arguments(kernel, args)
            raise

    def _bind(self, kernel: Kernel, args: Sequence[Any]) -> Any:
        variant = arguments.variant_for(1, 0, set(arguments.kinds_of(args)))
        launch = self._backend.bind(kernel, variant, arguments.narrow(args) if variant.single else args)
        if self._launches:
            self._launches.add(kernel, args, [launch])
        return launch

    def repeat(self, step: Callable[[], object], count: int) -> None:
        """Call `step()` `count` times; a GPU replays most of the calls as a CUDA graph. Collective if `step` is.

        A replayed call runs no Python. So `step` works in place on the device, and changes nothing on the host but by
        `Field.swap`. One that is seen to do otherwise in its first calls, or that reduces or communicates, is
        simply called.

        >>> import hpcpar as hp
        >>> world = hp.init("cpu")
        >>> x = world.zeros(2)
        >>> world.repeat(lambda: world.xp.add(x, 1, out=x), 100)
        >>> x.tolist()
        [100.0, 100.0]
        """
        graphs.repeat(self.comm, self._backend, step, count)

    def sum(self, value: Any) -> Any:
        """The sum over ranks of a `value`: a number, exactly rounded; or an array, in MPI's order. Collective.

        An array has the same shape and type on all ranks, and so has the result.
        """
        if np.ndim(value):
            host = self._checked(value, "sum")
            total = np.array(host, np.zeros(0, host.dtype).sum().dtype, order="C")  # small integers widen, as in NumPy
            self.comm.Allreduce(library.mpi().IN_PLACE, total)
            return self._like(value, total)
        number = _number(value)
        imaginary = reductions.limbs_of(number.imag) if isinstance(number, complex) else None
        real = reductions.limbs_of(number.real)
        return reductions.exact_sum(self.comm, real, imaginary, whole=isinstance(number, int))

    def min(self, value: Any) -> Any:
        """The least over ranks of a `value`: a number, or each element of an array. NaN propagates. Collective."""
        return self._extreme(value, largest=False)

    def max(self, value: Any) -> Any:
        """The greatest over ranks of a `value`: a number, or each element of an array. NaN propagates. Collective."""
        return self._extreme(value, largest=True)

    def exscan(self, value: Any) -> Any:
        """The sum of `value` over the lower ranks, and zero on rank 0: an exclusive prefix sum. Collective.

        `value` is a number, or an array of one shape on all ranks. Integers are exact; reals are added in MPI's order.

        >>> import hpcpar as hp
        >>> world = hp.init("cpu")
        >>> first_row = world.exscan(10)  # where each rank has 10 rows
        >>> first_row == 10 * world.rank
        True
        """
        if not np.ndim(value):
            number = _number(value)
            self.agree("reduction", {"operation": "exscan"})
            earlier = self.comm.exscan(number)
            return earlier if self.rank else type(number)()
        host = self._checked(value, "exscan")
        mine = np.array(host, np.zeros(0, host.dtype).sum().dtype, order="C")
        earlier = np.zeros_like(mine)
        self.comm.Exscan(mine, earlier)
        return self._like(value, earlier if self.rank else np.zeros_like(mine))

    def _extreme(self, value: Any, *, largest: bool) -> Any:
        if np.ndim(value):
            host = self._checked(value, "max" if largest else "min")
            return self._like(value, reductions.extremes(self.comm, host, largest=largest))
        return reductions.extreme(self.comm, _number(value), largest=largest)

    def _checked(self, array: Any, operation: str) -> np.ndarray[Any, Any]:
        """The array on the host, once all ranks are known to hold one of its shape and type: MPI does not check."""
        host = self.to_host(array)
        self.agree("reduction", {"operation": operation, "shape": host.shape, "type": host.dtype.name})
        if host.dtype.kind not in ("biuf" if operation in ("min", "max") else "biufc"):
            raise ArgumentError(f"an array of {host.dtype} has no {operation}")
        return host

    def _like(self, given: Any, result: Any) -> Any:
        return self.xp.asarray(result) if isinstance(given, self.xp.ndarray) else result

    def broadcast(self, value: T, root: int = 0) -> T:
        """The `root` rank's `value`, which is anything that pickles. Collective."""
        self.agree("broadcast", {"root": int(root)})
        if not 0 <= root < self.size:
            raise InputError(f"a broadcast's root is a rank from 0 to {self.size - 1}, not {root}")
        received: T = self.comm.bcast(value, root)
        return received

    def gather(self, value: T) -> list[T] | None:
        """On rank 0, a list of every rank's `value`, which is anything that pickles; elsewhere None. Collective."""
        values: list[T] | None = self.comm.gather(value)
        return values

    def allgather(self, value: T) -> list[T]:
        """A list of every rank's `value`, which is anything that pickles. It grows with the job. Collective."""
        values: list[T] = self.comm.allgather(value)
        return values

    def barrier(self) -> None:
        """Wait until all ranks have come here. Collective."""
        self.comm.Barrier()

    def agree(self, what: str, settings: Mapping[str, Any]) -> None:
        """Raise `InputError` on every rank unless all give equal `settings`. Collective.

        They are numbers, text and arrays, or lists, tuples, sets and dicts of these; other objects count by their
        `repr`. `what` names the thing that they describe. The error says which ranks gave which value.
        """
        require_equal(self.comm, what, settings)

    def together(self, doing: str) -> AbstractContextManager[None]:
        """A context whose block succeeds or fails on all ranks alike. Collective.

        If it raises `InputError`, `RunError` or `OSError` on any rank, all ranks raise one error. `doing` completes
        "cannot ..." in its message. The block must make no collective call after anything that can fail.

        >>> import hpcpar as hp
        >>> world = hp.init("cpu")
        >>> with world.together("read the mesh"):
        ...     text = open("absent.msh").read() if world.rank == 0 else None
        Traceback (most recent call last):
        hpcpar.core.errors.RunError: cannot read the mesh: No such file or directory: absent.msh
        """
        return together(self.comm, doing)

    def shuffle(self, destinations: Any, *arrays: Any) -> list[Any]:
        """Send row `i` of each of the `arrays` to the rank `destinations[i]`, and return those that arrive. Collective.

        `destinations` has the shape (n,), and each array (n, ...). Rank 0's rows come first, and each rank's keep their
        order. An array stays on its device. Only ranks that have rows for each other exchange messages.

        >>> import hpcpar as hp, numpy as np
        >>> world = hp.init("cpu")
        >>> (ids,) = world.shuffle(np.zeros(2, int), 2 * world.rank + np.arange(2))
        >>> ids.tolist() == (list(range(2 * world.size)) if world.rank == 0 else [])
        True
        """
        ranks = destinations if isinstance(destinations, self.xp.ndarray) else np.asarray(destinations)

        def check() -> tuple[None, dict[str, Any]]:
            check_numeric(self.xp, arrays)
            is_whole = ranks.ndim == 1 and (ranks.dtype.kind in "biu" or (ranks % 1 == 0).all())
            are_ranks = is_whole and ((ranks >= 0) & (ranks < self.size)).all()
            if not are_ranks or any(array.shape[:1] != ranks.shape for array in arrays):
                raise InputError(
                    f"shuffle takes one destination, from 0 to {self.size - 1}, for each row of each array"
                )
            return None, {"rows": [(array.shape[1:], array.dtype.str) for array in arrays]}

        agreed(self, "shuffle", check)
        planned = Shuffle(self.comm, self._channel, self._backend, self._is_staged, ranks)
        return [planned.move(array) for array in arrays]

    def split(self, color: Hashable) -> World:
        """The World of the ranks that give the same `color`, in their present order. Collective."""
        parts: dict[Hashable, int] = {}
        partition = tuple(parts.setdefault(c, len(parts)) for c in self.comm.allgather(color))
        if partition not in self._parts:  # MPI has few communicators to give, so each partition is made once
            part: Any = self.comm.Split(partition[self.rank], self.rank)
            self._parts[partition] = World(part, self._backend)
        return self._parts[partition]

    def mesh(self, **axes: int) -> Mesh:
        """Arrange the ranks on named `axes`, the last varying fastest; one size may be -1, for the rest. Collective.

        `mesh.name`, or `mesh["name"]`, is the World of the ranks that differ from this one along that axis only.
        """
        self.agree("mesh", {"order": list(axes), **axes})
        known = math.prod(size for size in axes.values() if size != -1)
        sizes = [self.size // max(known, 1) if size == -1 else size for size in axes.values()]
        if not sizes or min(sizes) < 1 or math.prod(sizes) != self.size:
            raise InputError(f"the sizes of the mesh {axes} must multiply to the number of ranks, {self.size}")
        place = np.unravel_index(self.rank, sizes)
        return Mesh({name: self.split((*place[:axis], *place[axis + 1 :])) for axis, name in enumerate(axes)})

    @functools.cached_property
    def _background(self) -> Any:
        """A communicator for a second thread. Its first use is collective."""
        return self.comm.collectively("Dup", library.mpi().Intracomm(self.comm).Dup)

    @functools.cached_property
    def _out_of_band(self) -> Any:
        """A communicator that stays in step when the others may not. Its first use is collective."""
        return self.comm.collectively("Dup", library.mpi().Intracomm(self.comm).Dup)

    @functools.cached_property
    def _ranks_per_node(self) -> int:
        """The longest run of ranks such that each such run, from rank 0 on, lies on one node. At first collective."""
        node = self.comm.Split_type(library.mpi().COMM_TYPE_SHARED)
        is_in_one_run = node.bcast(self.rank) + node.rank == self.rank
        length = node.size if is_in_one_run else 1
        is_last = node.allreduce(self.rank == self.size - 1)  # that node may be partly filled
        node.Free()
        return int(self.comm.allreduce(0 if is_last and is_in_one_run else length, op=math.gcd)) or self.size

    @functools.cached_property
    def _route(self) -> tuple[str, str]:
        """How device buffers reach MPI, "direct" or "staged", and why."""
        asked = os.environ.get("HPCPAR_ROUTE", "auto")
        if asked not in ("auto", "direct", "staged"):
            raise InputError(f"HPCPAR_ROUTE must be auto, direct or staged, not {asked!r}")
        if asked != "auto":
            return asked, f"HPCPAR_ROUTE={asked}"
        aware, reason = library.is_cuda_aware()
        return "direct" if aware else "staged", reason

    @property
    def _is_staged(self) -> bool:
        """Whether this World's arrays reach MPI through copies in host memory."""
        return self.device == "gpu" and self._route[0] == "staged"


class Mesh(dict[str, World]):
    """The Worlds along the axes of `World.mesh`, as items and as attributes."""

    def __getattr__(self, name: str) -> World:
        if name not in self:
            raise AttributeError(f"the mesh has no axis {name!r}; it has {', '.join(self)}")
        return self[name]


def _number(value: Any) -> Any:
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, numbers.Number):
        raise ArgumentError(f"a reduction takes a number or an array, not a {type(value).__name__}")
    return int(number) if isinstance(number, bool) else number
