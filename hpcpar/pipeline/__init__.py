"""Pipeline parallelism: schedules (GPipe, 1F1B, zero-bubble) as data, and one executor. See docs/pipelines.md."""

from hpcpar.pipeline.actions import Action, Schedule
from hpcpar.pipeline.executor import Pipeline
from hpcpar.pipeline.memory import StageMemory, peak_memory
from hpcpar.pipeline.partition import split_layers
from hpcpar.pipeline.picture import draw
from hpcpar.pipeline.schedules import SCHEDULES, make_schedule
from hpcpar.pipeline.simulator import check, simulate
from hpcpar.pipeline.stage import Stage

__all__ = [
    "SCHEDULES",
    "Action",
    "Pipeline",
    "Schedule",
    "Stage",
    "StageMemory",
    "check",
    "draw",
    "make_schedule",
    "peak_memory",
    "simulate",
    "split_layers",
]
