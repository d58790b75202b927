"""The engine's side in each worker process, one for each device."""
