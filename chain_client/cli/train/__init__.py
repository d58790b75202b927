"""The `train` command, and its options in groups."""
