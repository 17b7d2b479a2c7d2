"""The reduced camera system, which is the Schur complement of the points: formed, stored and solved across ranks.

Each rank holds its own points' share S_r and b_r, over the images that they touch. Images may share parameters, in a
rig or through their intrinsics, so the unknowns are the parameter blocks of `cameras.Unknowns`. With K, the Jacobian of
the images' parameters by those blocks, the system is

    (sum K' S_r K) step = sum K' b_r

    dense           the sum is formed, and rank 0 factors it by Cholesky            Ceres's DENSE_SCHUR
    sparse          PCG, in which each rank multiplies by its stored S_r            ITERATIVE_SCHUR, explicit
    matrix-free     PCG, in which each rank multiplies through the observations     ITERATIVE_SCHUR, implicit

The preconditioner is block Jacobi, Ceres's SCHUR_JACOBI.
"""

from __future__ import annotations

import numpy as np
import scipy.linalg
import scipy.sparse

import hpcpar as hp
from hpcpar.solvers.bundle import point_batches, segments
from hpcpar.solvers.bundle.assembly import Assembler, assembler_for
from hpcpar.solvers.bundle.blocks import Matrix, Operator, Pattern, Structure
from hpcpar.solvers.bundle.cameras import Cameras, Indices, Unknowns, Values
from hpcpar.solvers.bundle.jacobi import BlockJacobi, regularized
from hpcpar.solvers.bundle.partition import Partition
from hpcpar.solvers.bundle.priors import ImageTerms
from hpcpar.solvers.bundle.projection import Array
from hpcpar.solvers.bundle.runs import is_first_holder
from hpcpar.solvers.bundle.schur import Scene, Tracks, Width

LARGEST_DENSE = 1500
"""Unknowns. Asked for by name, the dense method takes ten times as many."""
MOST_PAIRS = 50
MOST_BYTES = 120
"""For an observation. With more pairs in the tracks to go through, or more bytes in S, that is not formed."""
_FORCING = 0.03
_MOST_PCG_ITERATIONS = 500
"""PCG stops at this relative residual, the forcing term of an inexact Newton method; or after so many iterations."""

BlockJacobian = tuple[Indices, Indices, Values]
"""The block rows, block columns and blocks of K."""


def _choose_method(world: hp.World, tracks: Tracks, unknowns: Unknowns, method: str) -> tuple[str, Assembler]:
    """The method, and what forms the blocks of S that it stores."""
    width = (0,) * unknowns.width
    if method == "dense" and unknowns.count > 10 * LARGEST_DENSE:
        raise hp.InputError(f"the dense method takes {10 * LARGEST_DENSE:,} unknowns, and here are {unknowns.count:,}")
    if method == "auto" and unknowns.count <= LARGEST_DENSE:
        method = "dense"
    observations = world.sum(len(tracks.image))
    pairs = world.sum(int(world.xp.square(world.xp.diff(tracks.starts)).sum())) // 2
    if method != "matrix-free" and (method != "auto" or pairs <= MOST_PAIRS * observations):
        assembler = assembler_for(world, tracks, width, is_diagonal=False)
        stored_bytes = assembler.block_count * 8 * unknowns.width**2
        if method != "auto" or world.sum(stored_bytes) <= MOST_BYTES * observations + 2**26:
            return "sparse" if method == "auto" else method, assembler
    return "matrix-free", assembler_for(world, tracks, width, is_diagonal=True)


def _block_matrix(rows: Indices, columns: Indices, blocks: Values, shape: tuple[int, int]) -> Array:
    starts = np.searchsorted(rows, np.arange(shape[0] + 1))
    width = blocks.shape[1]
    return scipy.sparse.bsr_array((blocks, columns, starts), (shape[0] * width, shape[1] * width))


@hp.compiled
def _add_dense(
    half: Array, blocks: Array, b: Array, rows: Array, columns: Array, starts: Array, to: Array, k: Array
) -> None:
    """Add K' U K, and in the last row K' b. U + U' is S, of which `blocks` are the upper triangle; K is CSR."""
    width = blocks.shape[1]
    for i in range(len(b)):
        for left in range(starts[i], starts[i + 1]):
            half[-1, to[left]] += k[left] * b[i]
    for n in range(len(blocks)):
        for i in range(width):
            for left in range(starts[rows[n] * width + i], starts[rows[n] * width + i + 1]):
                factor = k[left] * (0.5 if rows[n] == columns[n] else 1.0)
                target = half[to[left]]
                for j in range(width):
                    for right in range(starts[columns[n] * width + j], starts[columns[n] * width + j + 1]):
                        target[to[right]] += factor * blocks[n, i, j] * k[right]


class ReducedCameraSystem:
    """Finds the cameras' step. Collective.

    Args:
        world: the ranks.
        part: the partition of the points.
        tracks: `part.device_tracks`.
        unknowns: the parameter blocks of this rank's images.
        method: one of `problem.METHODS`.

    Attributes:
        method: the one that it uses, which is never "auto".
        width: the kernels' `schur.Width`.
        pcg_iterations: those of the last step.
    """

    def __init__(self, world: hp.World, part: Partition, tracks: Tracks, unknowns: Unknowns, method: str) -> None:
        self._world = world
        self._images = np.arange(len(part.images))
        self._tracks = tracks
        self._unknowns = unknowns
        self.method, self._assembler = _choose_method(world, tracks, unknowns, method)
        self.width = (0,) * unknowns.width
        self.pcg_iterations = 0
        count = len(part.images)
        width = unknowns.width
        rows, columns = self._assembler.entries()
        which = world.xp.arange(len(rows))
        above = world.xp.flatnonzero(rows != columns)
        self._s = Matrix(
            world.xp.empty((len(which), width, width)),
            Pattern.of(world, count, rows, columns, which),
            Pattern.of(world, count, columns[above], rows[above], above),
        )
        if self.method == "dense":
            self._entries = world.to_host(rows), world.to_host(columns)
        elif self.method == "sparse":
            self._structure = Structure(world, self._s.plain, self._s.mirrored, self.width)
        self._b = world.xp.empty((count, width))
        self._diagonal_damping = world.xp.empty((count, width))
        self._k_blocks: BlockJacobian | None = None
        self._pcg: _BlockJacobiPcg | None = None

    @property
    def rounds(self) -> int:
        """`pcg_iterations`, by its name in release 0.1.0."""
        return self.pcg_iterations

    def solve(
        self,
        cameras: Cameras,
        scene: Scene,
        factors: Array,
        damping: float,
        negligible: float,
        priors: ImageTerms | None = None,
    ) -> tuple[Values, Array, Array] | None:
        """Form the system and solve it. Collective.

        Args:
            cameras, scene: the present estimate of this rank's images and points.
            factors: (p, FACTOR), from `schur.eliminate`.
            damping: LM's.
            negligible: a decrease of the cost that PCG need not iterate for.
            priors: what the images' surveyed positions add.

        Returns:
            The step of this rank's parameter blocks, (blocks, width); that of its images, (images, width); and their
            part of the predicted decrease of the cost. The last two are on the device. None if rounding has left the
            system indefinite.
        """
        world = self._world
        count = len(self._images)
        self._assembler.form(self._s, self._b, self._diagonal_damping, factors, scene, damping)
        if priors:
            self._s.blocks[self._s.plain.starts[priors.images]] += priors.blocks
            self._b[priors.images] += priors.b
        if self._k_blocks is None or len(cameras.sensors):
            self._k_blocks = self._unknowns.block_jacobian(cameras, self._images)
            self._k = _block_matrix(*self._k_blocks, (count, len(self._unknowns.free)))
            if self.method == "dense":
                self._k_rows = self._k.tocsr()
                self._k_rows.eliminate_zeros()  # which leaves only the columns of free parameters
            else:
                self._pcg = self._pcg or _BlockJacobiPcg(world, self._k_blocks, count, self._unknowns)
                self._pcg.set_jacobian(self._k_blocks[2])
        if self._pcg is None:
            step = self._solve_dense()
        else:
            diagonal = self._s.blocks[self._s.plain.starts[:-1]]
            product = self._product(scene, factors, priors)
            step, self.pcg_iterations = self._pcg.solve(product, diagonal, self._b, negligible)
        if step is None:
            return None
        x = world.xp.asarray((self._k @ step.ravel()).reshape(count, len(self.width)))
        return step, x, 0.5 * (x * (self._b + self._diagonal_damping * x)).sum()

    def _product(self, scene: Scene, factors: Array, priors: ImageTerms | None) -> Operator:
        world = self._world
        if self.method == "sparse":
            return self._structure.operator(self._s.blocks)
        y = world.xp.empty((len(factors), 3), order=segments.layout(world))

        def product(out: Array, x: Array) -> None:
            point_batches.to_points(world, y, x, factors, self._tracks, scene, self.width)
            self._assembler.to_images(out, y, x, self._diagonal_damping, factors, scene)
            if priors:
                out[priors.images] += (priors.blocks * x[priors.images][:, None]).sum(axis=2)

        return product

    def _solve_dense(self) -> Values | None:
        world = self._world
        free = self._unknowns.free
        count = self._unknowns.count
        k = self._k_rows
        numbers = self._unknowns.first_unknown[:, None] + free.cumsum(axis=1) - 1
        system = np.zeros((count + 1, count))
        blocks, b = world.to_host(self._s.blocks), world.to_host(self._b).ravel()
        _add_dense(system, blocks, b, *self._entries, k.indptr, numbers.ravel()[k.indices], k.data)
        system[:-1] += system[:-1].T
        system = world.sum(system)
        solution = None
        if world.rank == 0:  # alone, so that all ranks get the same bits
            factor, failed = scipy.linalg.lapack.dpotrf(regularized(system[:-1]).T, overwrite_a=True)
            if not failed and np.isfinite(system[-1]).all():
                solution = scipy.linalg.lapack.dpotrs(factor, system[-1])[0] if count else system[-1]
        if (solution := world.broadcast(solution)) is None:
            return None
        step = np.zeros(free.shape)
        step[free] = solution[numbers[free]]
        return step


class _BlockJacobiPcg:
    """PCG over the parameter blocks. The lowest rank that touches a block owns it; on the others it is a ghost."""

    def __init__(self, world: hp.World, k_blocks: BlockJacobian, images: int, unknowns: Unknowns) -> None:
        block_count = len(unknowns.free)
        width: Width = (0,) * unknowns.width
        rows, columns, _ = k_blocks
        touched = np.unique(columns)
        mine = is_first_holder(world, unknowns.blocks[touched], unknowns.block_count)
        self._world = world
        self._count = block_count
        self._owned = touched[mine]
        self._touched = np.append(self._owned, touched[~mine])
        self._exchange = hp.Exchange(world, unknowns.blocks[self._owned], unknowns.blocks[touched[~mine]])
        numbers = np.zeros(block_count, np.int64)
        self._length = len(touched)
        numbers[self._touched] = np.arange(self._length)
        which = np.arange(len(rows))
        own = world.xp.arange(len(self._owned))
        by_image = Pattern.of(world, images, rows, numbers[columns], which)
        by_block = Pattern.of(world, self._length, numbers[columns], rows, which)
        diagonal = Pattern(world.xp.arange(len(own) + 1), own, own)
        self._k_structure = Structure(world, by_image, Pattern.empty(world, images), width)
        self._k_transposed_structure = Structure(world, Pattern.empty(world, self._length), by_block, width)
        self._diagonal_structure = Structure(world, diagonal, Pattern.empty(world, len(own)), width)
        self._jacobi = BlockJacobi(world, by_block, len(own), self._exchange, width)

    def set_jacobian(self, blocks: Values) -> None:
        """Take new values of K's blocks."""
        self._k = self._world.xp.asarray(blocks)
        self._times_k = self._k_structure.operator(self._k)
        self._times_k_transposed = self._k_transposed_structure.operator(self._k)

    def solve(self, product: Operator, diagonal: Array, b: Array, negligible: float) -> tuple[Values | None, int]:
        """The step of this rank's parameter blocks, and the iterations that it took. `product` multiplies by S_r."""
        world = self._world
        xp = world.xp
        owned = len(self._owned)
        width = b.shape[1]
        if (inverses := self._jacobi.inverses(self._k, diagonal)) is None:
            return None, 0
        local = xp.empty((self._length, width))
        x = xp.empty(b.shape)
        y = xp.empty(b.shape)

        def assemble(values: Array) -> Array:
            """The owned rows of the sum over ranks of K' values."""
            self._times_k_transposed(local, values)
            self._exchange.reverse(local)
            return local[:owned]

        def multiply(out: Array, values: Array) -> None:
            local[:owned] = values
            self._exchange.forward(local)
            self._times_k(x, local)
            product(y, x)
            out[...] = assemble(y)

        found = xp.zeros((owned, width))
        step = np.zeros((self._count, width))
        try:
            iterations = hp.cg(
                world,
                multiply,
                assemble(b).copy(),
                found,
                precondition=self._diagonal_structure.operator(inverses),
                rtol=_FORCING,
                atol=(negligible / _MOST_PCG_ITERATIONS) ** 0.5,
                max_iterations=_MOST_PCG_ITERATIONS,
                warn=False,  # an inexact step is still a step
            ).iterations
        except hp.RunError:
            return None, 0
        local[:owned] = found
        self._exchange.forward(local)
        step[self._touched] = world.to_host(local)
        return step, iterations
