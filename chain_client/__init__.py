"""A Python client for Psyche."""
