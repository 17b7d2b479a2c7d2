"""Find this rank's GPU."""

from __future__ import annotations

from hpcpar.device.base import Device
from hpcpar.io.errors import InputError, missing_extra


def find_gpu(local_rank: int) -> Device | InputError:
    """The GPU for the n-th rank of a node, or the reason that there is none."""
    try:
        from hpcpar.device import gpu
    except ImportError as error:
        return missing_extra(f"GPU support ({error.name}; for CUDA 12 the extra is cuda12)", "cuda13")
    try:
        visible = gpu.count()
    except RuntimeError as error:
        return InputError(f"no GPU was found ({error}); run on a node that has one, or with the device cpu")
    if not visible:
        return InputError("no GPU is visible; check CUDA_VISIBLE_DEVICES, or run with the device cpu")
    return gpu.Gpu(local_rank % visible)
