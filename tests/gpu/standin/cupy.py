"""A stand-in for CuPy, for use with Numba's CUDA simulator.

Its arrays lie in host memory, but are as strict as CuPy's: MPI sees only `__cuda_array_interface__`, and they do
not mix with NumPy arrays. Kernels and asynchronous copies wait on a stream until something synchronizes it, so
code that hands MPI a buffer too early sends stale values.
"""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import numpy as np
from numba import cuda as simulator
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
from numba.cuda.simulator.kernel import FakeCUDAKernel
from raw_kernels import RawKernel  # noqa: F401

launches = []
"""The name of each kernel that was launched."""
pointers_taken = []
_stream, _alive = [], []


def _synchronize():
    while _stream:
        _stream.pop(0)()


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was mixed with device arrays")
    if isinstance(value, tuple):
        return tuple(map(_unwrap, value))
    return value._values if isinstance(value, ndarray) else value


def _on_device(function, *args, **options):
    _synchronize()
    result = function(*map(_unwrap, args), **{key: _unwrap(value) for key, value in options.items()})
    return ndarray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values):
        self._values = values
        self.data = SimpleNamespace(ptr=values.ctypes.data)
        _alive.append(values)  # as with CuPy's pool, memory outlives the work that waits on the stream

    @property
    def __cuda_array_interface__(self):
        pointers_taken.append(self.data.ptr)
        return {
            key: self._values.__array_interface__[key] for key in ("data", "shape", "strides", "typestr", "version")
        }

    def __array__(self, *args, **options):
        raise TypeError("implicit conversion to a NumPy array")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return _on_device(getattr(ufunc, method), *args, **options)

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "ndim", "size", "flags", "nbytes"):
            return getattr(self._values, name)
        if name in ("ravel", "view", "reshape", "transpose"):
            return lambda *args: ndarray(getattr(self._values, name)(*args))
        if name in ("min", "max", "sum", "any", "all", "take", "astype", "copy", "item", "argmax"):
            return functools.partial(_on_device, getattr(self._values, name))
        raise AttributeError(name)

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self.item())

    def __getitem__(self, index):
        return _on_device(self._values.__getitem__, index)

    def __setitem__(self, index, values):
        _on_device(self._values.__setitem__, index, values)

    def get(self, out, blocking):
        _stream.append(lambda: np.copyto(out, self._values))
        if blocking:
            _synchronize()

    def set(self, host, stream):
        _stream.append(lambda: np.copyto(self._values, host))


def asarray(values, dtype=None):
    return (
        values.astype(dtype or values.dtype, copy=False)
        if isinstance(values, ndarray)
        else ndarray(np.array(values, dtype))
    )


def asnumpy(values):
    _synchronize()
    return np.array(values._values if isinstance(values, ndarray) else values)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return functools.partial(_on_device, getattr(np, name))


_PROPERTIES = {"name": b"stand-in", "totalGlobalMem": 2**33}
_PROPERTIES |= {"major": 8, "multiProcessorCount": 4, "sharedMemPerBlockOptin": 99 * 1024}
cuda = SimpleNamespace(
    Stream=SimpleNamespace(from_external=lambda stream: contextlib.nullcontext()),
    runtime=SimpleNamespace(getDeviceCount=lambda: 2, getDeviceProperties=lambda index: _PROPERTIES),
    Device=lambda index: SimpleNamespace(use=lambda: None),
    get_current_stream=lambda: SimpleNamespace(ptr=0, synchronize=_synchronize),
    alloc_pinned_memory=bytearray,
)


def _view(interface, sync):
    shape, strides, dtype = interface["shape"], interface["strides"], np.dtype(interface["typestr"])
    size = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + dtype.itemsize
    memory = (ctypes.c_char * max(size, 0)).from_address(interface["data"][0])
    return FakeCUDAArray(np.ndarray(shape, dtype, memory, 0, strides))


def _configure(kernel, configuration, now=FakeCUDAKernel.__getitem__):
    def launch(*args):
        launches.append(kernel.fn.__name__)
        _stream.append(lambda: now(kernel, configuration)(*args))

    return launch


simulator.from_cuda_array_interface = _view
simulator.select_device = lambda index: None
FakeCUDAKernel.__getitem__ = _configure
