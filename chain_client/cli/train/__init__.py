"""The commands for a machine that trains."""
