"""A structured grid, split among the ranks of a World. docs/architecture.md follows one `apply` through the layers."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpcpar.comm.identity import combined
from hpcpar.comm.transport import Pending, Transfer, Transfers
from hpcpar.comm.world import World
from hpcpar.compiler.arguments import KERNEL_TYPES, check_arguments
from hpcpar.compiler.kernel import Kernel
from hpcpar.core import clock
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.core.layout import Layout
from hpcpar.grid import balance, boundary, fusion, hazards, random
from hpcpar.grid.arguments import prepare
from hpcpar.grid.cells import Cells, near
from hpcpar.grid.decomposition import check_layout, decompose
from hpcpar.grid.field import Field, begin_transfer, check_field, check_no_transfer
from hpcpar.grid.subdomain import Subdomain


class Grid(Subdomain):
    """Cells in 1 to 3 dimensions, of which each rank owns one block, or none if they are too few. Collective.

    Args:
        world: the ranks.
        shape: the number of cells along each axis.
        extent: (lo, hi) for each axis; by default the unit box.
        periodic: one bool, or one for each axis.
        halo: the number of cells that a stencil reaches.
        corners: whether it reaches diagonally.
        ranks: the number of blocks along each axis, with 0 for any: (0, 0, 1) gives pencils along the last axis.
        layout: in place of `ranks`, the blocks themselves, such as `other.layout.coarsened(2)`.

    Attributes:
        slices: the owned block, in global indices.
        offset: what makes a kernel's indices global.
        spacing: the size of a cell.
        layout: all ranks' blocks.
        is_idle: whether this rank owns no cells.

    >>> import hpcpar as hp
    >>> grid = hp.Grid(hp.init("cpu"), (8, 6), periodic=True)
    >>> u = grid.field()
    >>> u.owned = 0.5
    >>> grid.exchange(u)
    >>> u.sum()
    24.0
    """

    def __init__(
        self,
        world: World,
        shape: int | Sequence[int],
        *,
        extent: Sequence[Sequence[float]] | None = None,
        periodic: bool | Sequence[bool] = False,
        halo: int = 1,
        corners: bool = True,
        ranks: Sequence[int] | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.world = world
        try:
            self.shape = tuple(map(operator.index, np.atleast_1d(shape)))
            self.ndim = len(self.shape)
            self.halo = operator.index(halo)
            self.corners = bool(corners)
            self.periodic = tuple(map(bool, _per_axis(periodic, self.ndim, "periodic")))
            spans = [(0, 1)] * self.ndim if extent is None else np.atleast_2d(extent)
            self.extent = tuple((float(lo), float(hi)) for lo, hi in _per_axis(spans, self.ndim, "extent"))
            fixed = None if ranks is None else tuple(map(operator.index, _per_axis(ranks, self.ndim, "ranks")))
        except (TypeError, ValueError) as error:
            raise InputError(f"a Grid of shape {shape} cannot be made: {error}") from error
        settings = {name: getattr(self, name) for name in ("shape", "extent", "periodic", "halo", "corners")}
        world.agree("grid", settings | {"ranks": fixed, "layout": getattr(layout, "digest", None)})
        if not 1 <= self.ndim <= 3 or min(self.shape) < 1:
            raise InputError(f"a grid has 1 to 3 axes of at least one cell, which {self.shape} has not")
        if halo < 0:
            raise InputError(f"halo must be 0 or more, not {halo}")
        if not all(lo < hi and math.isfinite(hi - lo) for lo, hi in self.extent):
            raise InputError(f"extent must be a finite (lo, hi) with lo < hi for each axis, not {self.extent}")
        if layout is None:
            layout = decompose(self.shape, world.size, self.halo, self.periodic, fixed, world._ranks_per_node)
        elif fixed is not None or not isinstance(layout, Layout):
            raise InputError("`layout` is an hp.Layout, and takes the place of `ranks`")
        else:
            with world.together("use the layout"):
                cells = check_layout(layout, self.shape, self.halo, world.rank)
            if world.sum(cells) != math.prod(self.shape):
                raise InputError(f"the blocks of the {world.size} ranks in {layout} do not cover the grid")
        self._cell_extent = self.extent
        self._adopt(layout)

    def _adopt(self, layout: Layout) -> None:
        super()._adopt(layout)
        self._owned_cells = self.cells()
        self._family: dict[tuple[int, ...], Grid] = {(): self}
        """The grid of the cells, and those of their faces that have been made, by `stagger`."""

    def staggered(self, stagger: int | Sequence[int]) -> Grid:
        """The grid of the faces across the axis `stagger`; with several axes, of edges or corners. Not collective.

        Face i is the low side of cell i, and has the same index in a kernel. Unless the axis is periodic, there is one
        more face than cells. The two grids take each other's fields.
        """
        axes: Any = stagger if isinstance(stagger, tuple | list) else [stagger]
        if not all(type(axis) is not bool and axis in range(self.ndim) for axis in axes):
            raise InputError(f"stagger is an axis from 0 to {self.ndim - 1}, or a tuple of axes, not {stagger!r}")
        if (key := tuple(sorted(set(map(int, axes))))) not in self._family:
            self._family[key] = self._family[()]._faces(key)
        return self._family[key]

    def _faces(self, axes: tuple[int, ...]) -> Grid:
        extra = [int(axis in axes and not wraps) for axis, wraps in enumerate(self.periodic)]
        faces = copy.copy(self)
        faces.stagger = axes
        faces.shape = tuple(map(operator.add, self.shape, extra))
        faces.extent = tuple(
            (lo - step / 2, hi + (more - 0.5) * step) if axis in axes else (lo, hi)
            for axis, ((lo, hi), step, more) in enumerate(zip(self.extent, self.spacing, extra, strict=True))
        )
        faces._adopt(self.layout.extended(extra))
        faces.spacing = self.spacing
        faces._cell_extent = self.extent
        faces._cell_layout = self.layout
        faces._family = self._family
        return faces

    def balanced(self, work: Field) -> Grid:
        """The same cells, cut by planes so that the ranks' sums of the field `work` are nearly equal. Collective."""
        check_field(self, work)
        if self.stagger or work.stagger:
            raise InputError("`balanced` takes the grid of the cells, and a field on them")
        grid = copy.copy(self)
        grid._adopt(balance.balanced_layout(work))
        return grid

    def coords(self) -> tuple[Array, ...]:
        """The centers of the owned cells: a float64 array for each axis, shaped to broadcast. Not collective."""
        return self._centers(0)

    def field(
        self,
        dtype: DTypeLike = np.float64,
        components: int | Sequence[int] = (),
        *,
        stagger: int | Sequence[int] | None = None,
    ) -> Field:
        """A new field of zeros of `dtype`. `components` are leading axes: `u[c, i, j]` in a kernel. Not collective.

        With `stagger`, its values lie on the faces across that axis, and its `grid` is `staggered(stagger)`.
        """
        leading = tuple(map(operator.index, np.atleast_1d(components)))
        if min(leading, default=1) < 1:
            raise InputError(f"components must be at least 1, not {components}")
        grid = self if stagger is None else self.staggered(stagger)
        return grid.wrap(grid._zeros(dtype, leading))

    def random(
        self,
        seed: int | Sequence[int],
        dtype: DTypeLike = np.float64,
        distribution: str = "uniform",
        *,
        components: int | Sequence[int] = (),
    ) -> Field:
        """A new field of random values, with the same bits on any layout and device. Not collective.

        Args:
            seed: a whole number, or a tuple of them such as (seed, step); the same on all ranks.
            dtype: float32 or float64.
            distribution: "uniform", in [0, 1); or "normal", with mean 0 and variance 1.
            components: as in `field`.

        >>> import hpcpar as hp
        >>> noise = hp.Grid(hp.init("cpu"), (100, 100)).random(7, distribution="normal")
        >>> round(noise.dot(noise) / 100**2, 1)
        1.0
        """
        random.randomize(field := self.field(dtype, components), seed, distribution)
        return field

    def wrap(self, array: Array) -> Field:
        """A field that is the caller's own `array`, with no copy. Not collective.

        The array is in C order. Its last axes hold the block and its halo, and any others are components.
        """
        xp = self.world.xp
        if not isinstance(array, xp.ndarray):
            raise InputError(f"wrap needs a {xp.__name__} array on the {self.world.device}, not {type(array)}")
        if array.shape[max(0, array.ndim - self.ndim) :] != self._padded_shape or not (array.size or self.is_idle):
            raise InputError(
                f"rank {self.world.rank}'s block with its halo has the shape {self._padded_shape}, not {array.shape}"
            )
        if not array.flags.c_contiguous or not getattr(array.flags, "writeable", True):
            raise InputError("wrap needs a writable array in C order; for Fortran order, wrap its transpose, array.T")
        if array.dtype.char not in KERNEL_TYPES or not array.dtype.isnative:
            raise InputError(f"a field holds bools, integers, or 32- or 64-bit reals or complex, not {array.dtype}")
        return Field(self, array)

    def exchange(self, *fields: Field) -> None:
        """Fill the halos of `fields` from their owners, in one round. Collective.

        Halo cells beyond a non-periodic edge are left alone.
        """
        planned, arrays = self._halo_transfer(fields, add=False)
        planned.run(arrays, arrays)

    def begin_exchange(self, *fields: Field) -> Pending[None]:
        """Start `exchange` of `fields`, so that other work can overlap it. Collective.

        Until its `end`, neither read their halos nor write the owned cells within `halo` of the block's sides.
        """
        planned, arrays = self._halo_transfer(fields, add=False)
        return begin_transfer(fields, planned, arrays, arrays, lambda: None)

    def accumulate(self, *fields: Field) -> None:
        """Add the halo cells of `fields` to the cells that they mirror, and set them to zero. Collective.

        It is the adjoint of `exchange`.
        """
        self.begin_accumulate(*fields).end()

    def begin_accumulate(self, *fields: Field) -> Pending[None]:
        """Start `accumulate` of `fields`. Until its `end`, leave their halos alone. Collective."""
        planned, arrays = self._halo_transfer(fields, add=True)

        def clear_halos() -> None:
            for field in fields:
                plan = field._domain._halo_plan
                received = [part for parts in plan.receives.values() for part in parts]
                for part in received + [target for target, _ in plan.copies]:
                    field.data[(..., *(slice(*span) for span in part.box))] = 0

        return begin_transfer(fields, planned, arrays, arrays, clear_halos)

    def _halo_transfer(self, fields: Sequence[Field], *, add: bool) -> tuple[Transfer, list[Array]]:
        """The transfer for these fields, and their arrays. `swap` only alternates between two cached transfers."""
        by_storage = {}
        for field in fields:
            check_field(self, field)
            if field._domain.shape != self.shape:
                return self._staggered_transfer(fields, add=add)
            field._is_exchanged = True
            by_storage[field._storage] = field._data
        check_no_transfer(fields)
        arrays = list(by_storage.values())
        operation = "Accumulation" if add else "Halo exchange"
        planned = self._cached_transfer((add, *by_storage), operation, self._halo_plan, arrays, arrays, add)
        planned.headers.describe(fields[0]._identity if len(fields) == 1 else combined(f._identity for f in fields))
        return planned, arrays

    def _staggered_transfer(self, fields: Sequence[Field], *, add: bool) -> tuple[Any, list[Array]]:
        """Fields with an extra face have plans of their own."""
        by_stagger: dict[tuple[int, ...], list[Field]] = {}
        for field in fields:
            check_field(self, field)
            by_stagger.setdefault(field.stagger, []).append(field)
        parts = [group[0].grid._halo_transfer(group, add=add) for group in by_stagger.values()]
        return Transfers(parts), [array for _, arrays in parts for array in arrays]

    def apply(self, kernel: Kernel, *args: Any, exchange: Sequence[Field] = (), where: Cells | None = None) -> None:
        """Run `kernel(i, j, ..., *args)` on every owned cell. Collective only with `exchange`.

        Args:
            kernel: a function marked `@hp.kernel`.
            args: fields, which arrive as their `data`; and arrays, numbers and tuples, which arrive as they are.
            exchange: fields whose halos are filled first, while the cells that do not need them are computed.
            where: other cells than the owned ones, from `cells`, `near` or `edge`.

        >>> import hpcpar as hp
        >>> @hp.kernel
        ... def difference(i, v, u):
        ...     v[i] = u[i + 1] - u[i]
        >>> grid = hp.Grid(hp.init("cpu"), 8, periodic=True)
        >>> u, v = grid.field(), grid.field()
        >>> u.owned = grid.coords()[0]
        >>> grid.apply(difference, v, u, exchange=[u])
        >>> v.max(), v.min()
        (0.125, -0.875)
        """
        cells = self._cells_of(where)
        exchanged = [exchange] if isinstance(exchange, Field) else exchange
        halos = self._halo_transfer(exchanged, add=False) if exchanged else None
        found = cells.launches and cells.launches.find(kernel, args)
        launch, kernel_args = (found[0], ()) if found else self._bind(kernel, args, cells)
        if clock.events is not None:
            launch = clock.span("compute", kernel.py_func.__name__)(launch)
        try:
            if halos:
                cells.overlap.run(launch, *halos)
            else:
                cells.run(launch)
        except Exception:
            check_arguments(kernel, kernel_args)
            raise

    def _bind(self, kernel: Kernel, args: Sequence[Any], cells: Cells) -> tuple[Any, Sequence[Any]]:
        """Check a call, and return its bound kernel, and its arguments with arrays in place of fields."""
        variant, (kernel_args,) = prepare(self, [(kernel, args, len(args))], cells.margin, set())
        hazards.check_apply(self, kernel, args, cells)
        try:
            launch = self.world._backend.bind(kernel, variant, kernel_args)
        except Exception:
            check_arguments(kernel, kernel_args)
            raise
        if cells.launches:
            cells.launches.add(kernel, args, [launch])
        return launch, kernel_args

    def _cells_of(self, where: Cells | None) -> Cells:
        if where is not None and where.layout != self._owned_cells.layout:
            raise InputError("the cells in `where` belong to another grid")
        return where or self._owned_cells

    def scratch(self, dtype: DTypeLike = np.float64, components: int = 0) -> fusion.Scratch:
        """Values of `dtype` that one kernel of `fuse` hands to later ones. Not collective.

        Kernels index them as a field, with one leading axis if there are `components`.
        """
        return fusion.Scratch(self, np.dtype(dtype), components)

    def fuse(self, *calls: fusion.Call, where: Cells | None = None) -> None:
        """Run several kernels as if one after the other. Each of `calls` is (kernel, arguments, grow). Not collective.

        A kernel runs on the owned cells, or those in `where`, and on `grow` more around them, or (below, above),
        where later kernels read its results. They hand results on only through `scratch`: none writes a field that
        another reads. On a CPU, 2 or 3 axes are swept once, and scratch takes a few rows or planes in the cache.
        """
        run = fusion.fuse
        if clock.events is not None:
            run = clock.span("compute", " + ".join(kernel.py_func.__name__ for kernel, _, _ in calls))(run)
        run(self, calls, self._cells_of(where))

    def cells(self, *, grow: int = 0) -> Cells:
        """The owned cells and `grow` layers of the halo, for `apply`, which saves an exchange. Not collective."""
        if not 0 <= grow <= self.halo:
            raise InputError(f"grow must be from 0 to the halo's width, {self.halo}, not {grow}")
        return Cells(self, [tuple((lo - grow, hi + grow) for lo, hi in self._owned_box)], self.halo - grow)

    def near(self, mask: Array | tuple[Array, ...]) -> Cells:
        """At least the owned cells within 8 cells of where `mask` is true, or of another rank. Not collective.

        `mask` has the shape of the owned cells; or it is a tuple of a vector along each axis, which stands for their
        outer product. The result is for skipping cells where a kernel would change nothing, and comes in boxes large
        enough to be fast. A mask on a GPU makes the host wait for it.
        """
        return near(self, mask)

    def edge(self, axis: int, side: str | int) -> Cells:
        """This rank's halo cells beyond the "low" (0) or "high" (1) `side` of an `axis`. Not collective.

        They include the corners, and are for boundary conditions written as kernels.
        """
        high = boundary.is_high(self, axis, side)
        box = [(0, n) for n in self._padded_shape]
        box[axis] = (self._owned_box[axis][1], self._padded_shape[axis]) if high else (0, self.halo)
        return Cells(self, [tuple(box)] if boundary.touches(self, axis, high) else [], 0, is_edge=True)

    def boundary(self, field: Field, axis: int, side: str | int, kind: str, value: Any = 0) -> None:
        """Fill the halo of `field` beyond the "low" (0) or "high" (1) `side` of an `axis`. Not collective.

        `kind` "dirichlet" holds the field at `value` on the outer face; "neumann" holds its outward derivative there.
        Both are of second order. `value` is a number, a function of the coordinates, or an array over this rank's part
        of the face. For a stencil that reaches diagonally, exchange first, and give a number or a function.
        A field that is staggered along `axis` has values on the outer face itself, which "dirichlet" sets too.
        """
        check_field(self, field)
        boundary.fill(field._domain if field.stagger or self.stagger else self, field, axis, side, kind, value)


def _per_axis(value: Any, ndim: int, name: str) -> Sequence[Any]:
    """One value for each axis."""
    values = list(value) if np.ndim(value) else [value] * ndim
    if len(values) != ndim:
        raise ValueError(f"{name} needs one entry for each of the {ndim} axes, but has {len(values)}")
    return values
