"""Run files: upstream's TOML, read into the values that the chain holds."""
