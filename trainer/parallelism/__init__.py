"""Choosing how to spread training over the available devices. Imports no torch.

job = Job(ModelShape.from_config("model/config.json"), seq_len=2048, samples=64, deadline=60)
layout = plan(job, discover()).layout
"""

from trainer.parallelism.discovery import discover
from trainer.parallelism.job import Job, Pins
from trainer.parallelism.machine import Machine
from trainer.parallelism.planner import NoPlan, Plan, plan
from trainer.parallelism.probes import record_probe
from trainer.parallelism.shape import ModelShape

__all__ = ["Job", "Machine", "ModelShape", "NoPlan", "Pins", "Plan", "discover", "plan", "record_probe"]
