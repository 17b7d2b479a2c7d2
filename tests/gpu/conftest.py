from types import SimpleNamespace

import pytest

from hpcpar.device.cpu import Cpu
from hpcpar.grid import fusion


@pytest.fixture
def cuda(monkeypatch):
    pytest.importorskip("numba_cuda")
    from hpcpar.device import cuda

    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0)))
    return cuda


@pytest.fixture
def launches(monkeypatch):
    """The first launch of each kernel, with its variant and arguments."""
    seen, bind = {}, Cpu.bind

    def record(self, kernel, variant, args):
        seen.setdefault(kernel, (variant, args))
        return bind(self, kernel, variant, args)

    monkeypatch.setattr(Cpu, "bind", record)
    monkeypatch.setattr(fusion, "MOST_GROWTH", -1)  # as on a GPU, each kernel has a launch of its own
    return seen
