"""Training in worker processes, driven from an event loop. The driving process never imports torch."""

from trainer.engine.cluster import Cluster, follow, join_cluster
from trainer.engine.engine import Engine, Probe, Trained
from trainer.engine.errors import EngineCrashed, NonFinite, OutOfMemory
from trainer.engine.inference import Score

__all__ = [
    "Cluster",
    "Engine",
    "EngineCrashed",
    "NonFinite",
    "OutOfMemory",
    "Probe",
    "Score",
    "Trained",
    "follow",
    "join_cluster",
]
