"""Find this rank's GPU."""

from __future__ import annotations

from hpcpar.device.base import Device
from hpcpar.io.errors import InputError, missing_extra


def find_gpu(local_rank: int | None) -> Device | InputError:
    """The GPU for the n-th rank of a node, or with None the current one; or the reason that there is none."""
    try:
        import cupy

        if not (visible := cupy.cuda.runtime.getDeviceCount()):
            return InputError("no GPU is visible; check CUDA_VISIBLE_DEVICES, or run with the device cpu")
        from hpcpar.device.gpu import Gpu
    except ImportError:
        return InputError(f"{missing_extra('GPU support', 'cuda13')}, or `cuda12` for CUDA 12")
    except RuntimeError as error:
        return InputError(f"no GPU was found ({error}); run on a node that has one, or with the device cpu")
    return Gpu(cupy.cuda.runtime.getDevice() if local_rank is None else local_rank % visible)
