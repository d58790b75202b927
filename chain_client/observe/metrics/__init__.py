"""The picture as numbers: one table, and the exporters that read it."""
