"""The commands that work on a model or its data, without a chain."""
