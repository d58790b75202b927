"""Model folders: fetching, checking, building and writing. `source`, `folder` and `writer` need no torch."""
