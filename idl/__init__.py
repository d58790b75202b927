"""Anchor IDLs of the programs."""
