"""The full-screen view of `train`: its contents, and control of the terminal."""
