"""The rules of a run, free of I/O, clocks, torch and RPC."""
