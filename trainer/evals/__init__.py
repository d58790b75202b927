"""Scoring a model on tasks. Importing this loads neither torch nor lm-eval."""

from trainer.evals.tasks import DEFAULT_SEED, Task, download_tasks, parse_tasks

__all__ = ["DEFAULT_SEED", "Task", "download_tasks", "parse_tasks"]
