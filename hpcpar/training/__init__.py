"""Data-parallel training: gradients summed in buckets, and an optimizer whose state is sharded."""

from hpcpar.training.adamw import AdamW
from hpcpar.training.replicas import Parameter

__all__ = ["AdamW", "Parameter"]
