"""Turning documents into what a run trains on. Nothing here imports torch."""
