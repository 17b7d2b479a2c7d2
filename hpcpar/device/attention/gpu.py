"""Compile and launch the CUDA kernels. They are C++, as Numba offers neither tensor cores nor unrolled registers."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from hpcpar.core import clock
from hpcpar.core.arrays import Array
from hpcpar.core.errors import InputError
from hpcpar.device.attention.interface import Scoring, SoftmaxState, accumulator_dtype

Words = tuple[int, ...]
"""Part of a struct of block.cu, whose members all have 64 bits."""

_ELEMENTS = {"float64": "double", "float32": "float", "float16": "unsigned short", "bfloat16": "unsigned short"}
_BLOCKS_PER_PROCESSOR = 4
_TILES_PER_SPLIT = 4
"""Fewer are not worth merging another split."""
_SOURCES = "instructions.cu", "warp.cu", "block.cu", "tiles.cu"
_TILINGS = (128, 64, 2), (64, 64, 2), (64, 32, 2), (64, 16, 2), (32, 16, 2), (16, 16, 2), (16, 16, 1)
"""Rows, columns and stages, the best first. More rows read the streamed side fewer times."""
_WARP = 32
_WARPS_PER_BLOCK = 4
"""In the kernels that take a warp for each item."""
_BOUNDS_BYTES = 40
_PROBLEM = struct.Struct("66q")
_BY_VALUE = np.dtype([("words", np.int64, _PROBLEM.size // 8)])
"""CuPy passes a NumPy array of one element by value."""
_NO_VIEW = (0,) * 5
_NO_SIDE = (0,) * 17


class Tiling(NamedTuple):
    """What the kernels are compiled for. Dims are padded to multiples of 16."""

    dtype: np.dtype[Any]
    dim: int
    value_dim: int
    rows: int
    columns: int
    stages: int = 2
    """The buffers for streamed tiles."""

    @classmethod
    def fitting(cls, dtype: np.dtype[Any], dim: int, value_dim: int, shared_bytes: int) -> Tiling:
        """The largest tiles that fit a block's shared memory, and leave registers for the results."""
        dims = -(-dim // 16) * 16, -(-value_dim // 16) * 16
        widest = 64 if dtype.itemsize == 2 and max(dims) <= 128 else 32
        for tiling in (cls(dtype, *dims, *sizes) for sizes in _TILINGS):
            if tiling.columns <= widest and tiling.shared_bytes(backward=True) <= shared_bytes:
                return tiling
        raise InputError(f"heads of dim {max(dim, value_dim)} in {dtype} do not fit this GPU; use a narrower type")

    def shared_bytes(self, backward: bool) -> int:
        """The size of `Shared`, or of `SharedInBackward`."""
        key_row, value_row = (dim * self.dtype.itemsize + 16 for dim in (self.dim, self.value_dim))
        resident_row = key_row + backward * value_row + 16
        streamed_row = key_row + value_row + 16 + 2 * accumulator_dtype(self.dtype).itemsize
        return self.rows * resident_row + self.stages * self.columns * streamed_row

    def source(self) -> str:
        """The kernels' text."""
        constants = {
            "Element": _ELEMENTS[self.dtype.name],
            "Real": _ELEMENTS[accumulator_dtype(self.dtype).name],
            "TENSOR_CORES": int(self.dtype.itemsize == 2),
            "HALF_TYPE": '"bf16"' if self.dtype.name == "bfloat16" else '"f16"',
            "DIM": self.dim,
            "VALUE_DIM": self.value_dim,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "STAGES": self.stages,
            "FORWARD_BYTES": self.shared_bytes(backward=False),
            "BACKWARD_BYTES": self.shared_bytes(backward=True),
        }
        files = [Path(__file__).with_name(name).read_text() for name in _SOURCES]
        return "\n".join([*(f"#define {name} {value}" for name, value in constants.items()), *files])


@functools.cache
def _properties(index: int) -> dict[str, Any]:
    return dict(cupy.cuda.runtime.getDeviceProperties(index))


class _Program:
    """The kernels of one tiling, on the current GPU."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self._real = accumulator_dtype(tiling.dtype).type
        self._shared_bytes = dict.fromkeys(("bound_tiles", "row_dots", "finish"), 0)
        self._shared_bytes["forward"] = tiling.shared_bytes(backward=False)
        self._shared_bytes |= dict.fromkeys(("backward_queries", "backward_keys"), tiling.shared_bytes(backward=True))
        source = tiling.source()  # CuPy compiles each text once
        self._kernels = {name: cupy.RawKernel(source, name, ("-std=c++17",)) for name in self._shared_bytes}
        for name, kernel in self._kernels.items():
            kernel.max_dynamic_shared_size_bytes = self._shared_bytes[name]

    def arguments(self, words: Words, scale: float) -> tuple[Any, Any]:
        """Those of every kernel. `words` are a `Problem` of block.cu."""
        return np.frombuffer(_PROBLEM.pack(*words), _BY_VALUE), self._real(scale)

    def launch_warps(self, name: str, warps: int, arguments: tuple[Any, Any]) -> None:
        self._kernels[name]((-(-warps // _WARPS_PER_BLOCK),), (_WARP * _WARPS_PER_BLOCK,), arguments)

    def launch_queries(self, name: str, out: Array, dout: Array, arrays: Sequence[Array], splits: int = 1) -> None:
        """A warp for each row of `out`. The `arrays` are the five views of a `Problem`."""
        batch, heads, tokens, value_dim = out.shape
        side = 0, 0, 0, 1, tokens, 0, 0, *_view(out), *_view(dout)
        words = _problem(side, _NO_SIDE, arrays, (batch, heads, splits, 0, value_dim, 0, 0))
        self.launch_warps(name, batch * heads * tokens, self.arguments(words, 1))

    def launch_blocks(self, name: str, heads: int, rows: int, arguments: tuple[Any, Any]) -> None:
        """For so many resident `rows` of each of so many `heads`, over all of the batch and all splits."""
        blocks = heads * -(-rows // self.tiling.rows)
        with clock.span("compute", "attention"):
            self._kernels[name]((blocks,), (2 * self.tiling.rows,), arguments, shared_mem=self._shared_bytes[name])


@functools.cache
@clock.span("compile", "compile")
def _program(index: int, dtype: np.dtype[Any], dim: int, value_dim: int) -> _Program:
    if dtype.itemsize == 2 and _properties(index)["major"] < 8:
        raise InputError(f"attention in {dtype} needs a GPU of compute capability 8.0 or later; use float32")
    return _Program(Tiling.fitting(dtype, dim, value_dim, _properties(index)["sharedMemPerBlockOptin"]))


def _view(array: Array) -> Words:
    return _NO_VIEW if array is None else (array.data.ptr, *array.strides, 0)[:5]


class _Side:
    """`Side` in block.cu: `a` is q or k, and `b` is dout or v. It holds the memory for its tiles' bounds."""

    def __init__(self, tiling: Tiling, key_heads: int, token_info: Array, a: Array, b: Array = None) -> None:
        batch, heads, tokens, _ = a.shape
        group = heads // key_heads
        self.rows = group * tokens
        tiles = -(-self.rows // tiling.columns)
        self.all_tiles = batch * tiles
        self._bounds = cupy.empty(self.all_tiles * _BOUNDS_BYTES, np.uint8)
        info = token_info.data.ptr, token_info.strides[0] // 8, token_info.strides[1] // 8
        self.words = *info, group, self.rows, tiles, self._bounds.data.ptr, *_view(a), *_view(b)


def _problem(resident: Words, streamed: Words, arrays: Sequence[Array], sizes: Words) -> Words:
    return resident + streamed + sum(map(_view, arrays), ()) + sizes


def _splits_along_batch(state: SoftmaxState) -> list[Array]:
    return [array.reshape((-1, *array.shape[2:])) for array in state]


class OnGpu:
    """The GPU's `Kernels`, which run on CuPy's current stream."""

    def __init__(self, device: Any) -> None:
        self._index = device.index

    def num_splits(self, q: Array, k: Array) -> int:
        blocks = len(k) * k.shape[1] * -(-(q.shape[1] // k.shape[1] * q.shape[2]) // 64)
        wanted = _BLOCKS_PER_PROCESSOR * _properties(self._index)["multiProcessorCount"]
        return int(max(1, min(wanted // blocks, k.shape[2] // (64 * _TILES_PER_SPLIT))))

    def decode(self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...]) -> None:
        return None

    def forward(
        self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...], state: SoftmaxState
    ) -> None:
        batch, heads, _, dim = keys[1].shape
        value_dim = keys[2].shape[3]
        splits = len(state.row_max)
        program = _program(self._index, keys[1].dtype, dim, value_dim)
        of_queries = _Side(program.tiling, heads, *queries[:2])
        of_keys = _Side(program.tiling, heads, *keys)
        sizes = batch, heads, splits, dim, value_dim, scoring.min_distance, scoring.max_distance
        words = _problem(of_queries.words, of_keys.words, [None, None, *_splits_along_batch(state)], sizes)
        arguments = program.arguments(words, scoring.scale)
        program.launch_warps("bound_tiles", of_queries.all_tiles + of_keys.all_tiles, arguments)
        program.launch_blocks("forward", splits * batch * heads, of_queries.rows, arguments)

    def finish(self, q: Array, state: SoftmaxState) -> tuple[Array, Array]:
        out = state.weighted_sum[0]
        lse = cupy.empty(q.shape[:3], np.float64)
        if lse.size:
            program = _program(self._index, q.dtype, q.shape[3], out.shape[3])
            program.launch_queries("finish", out, None, [lse, None, *_splits_along_batch(state)], len(state.row_max))
        return out, lse

    def delta(self, q: Array, dout: Array, out: Array) -> Array:
        delta = cupy.empty(q.shape[:3], accumulator_dtype(q.dtype))
        if delta.size:
            program = _program(self._index, q.dtype, q.shape[3], out.shape[3])
            program.launch_queries("row_dots", out, dout, [None, delta, None, None, None])
        return delta

    def backward(
        self, scoring: Scoring, queries: tuple[Array, ...], keys: tuple[Array, ...], dq: Array, dk: Array, dv: Array
    ) -> None:
        batch, heads, _, dim = dk.shape
        value_dim = dv.shape[3]
        program = _program(self._index, keys[1].dtype, dim, value_dim)
        of_queries = _Side(program.tiling, heads, *queries[:3])
        of_keys = _Side(program.tiling, heads, *keys)
        statistics = queries[3:]
        sizes = batch, heads, 1, dim, value_dim
        distances = scoring.min_distance, scoring.max_distance
        mirrored = -scoring.max_distance, -scoring.min_distance
        for_queries = _problem(of_queries.words, of_keys.words, [*statistics, dq, None, None], (*sizes, *distances))
        for_keys = _problem(of_keys.words, of_queries.words, [*statistics, dk, dv, None], (*sizes, *mirrored))
        arguments = program.arguments(for_queries, scoring.scale)
        program.launch_warps("bound_tiles", of_queries.all_tiles + of_keys.all_tiles, arguments)
        program.launch_blocks("backward_queries", batch * heads, of_queries.rows, arguments)
        program.launch_blocks("backward_keys", batch * heads, of_keys.rows, program.arguments(for_keys, scoring.scale))
