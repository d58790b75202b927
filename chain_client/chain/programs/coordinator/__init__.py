"""The coordinator program, which holds a run's state."""
