"""Training in worker processes, driven from an event loop. The driving process never imports torch."""

from trainer.engine.driver.inference import Score
from trainer.engine.driver.rendezvous import Cluster, follow, join_cluster
from trainer.engine.engine import Engine, Probe, StepResult
from trainer.engine.errors import EngineCrashed, NonFinite, OutOfMemory

__all__ = [
    "Cluster",
    "Engine",
    "EngineCrashed",
    "NonFinite",
    "OutOfMemory",
    "Probe",
    "Score",
    "StepResult",
    "follow",
    "join_cluster",
]
