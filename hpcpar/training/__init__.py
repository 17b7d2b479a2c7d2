"""Parallel training: where parameters lie, tensor parallelism, full sharding (ZeRO-3), and a sharded optimizer."""

from hpcpar.training.adamw import AdamW, NotFinite
from hpcpar.training.placement import Placement
from hpcpar.training.replicas import Parameter
from hpcpar.training.sharding import FullSharding
from hpcpar.training.tensor_parallel import TensorParallel, cross_entropy

__all__ = ["AdamW", "FullSharding", "NotFinite", "Parameter", "Placement", "TensorParallel", "cross_entropy"]
