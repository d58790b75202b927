"""The commands that create, inspect and manage a run."""
