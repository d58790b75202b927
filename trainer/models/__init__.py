"""Model folders: fetching, checking, building and writing them. Only `build` and `generate` import torch."""
