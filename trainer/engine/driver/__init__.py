"""The engine's side in the client's process. It never imports torch."""
