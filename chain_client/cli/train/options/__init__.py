"""The options of `train` and `doctor`, in groups."""
