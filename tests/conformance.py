"""Finds the test vectors, which vectors/README.md describes."""

import json
import os
from pathlib import Path

import pytest

VECTORS = Path(__file__).parent / "vectors"
ROOT = Path(os.environ.get("CONFORMANCE_DIR", Path(__file__).parents[2] / "shared" / "conformance"))
# Others' files, which this repository may not carry. They are read from ROOT.
EXTERNAL = ("upstream-files/", "parallelism/")


def path(name):
    """Skips if an external file is absent: ask for one inside a test, so that only that test skips."""
    if not name.startswith(EXTERNAL):
        return (VECTORS / name).resolve(strict=True)
    if not (ROOT / name).exists():
        pytest.skip(f"no {name}: set CONFORMANCE_DIR to the folder that has it")
    return ROOT / name


def load(name):
    return json.loads(path(name).read_text(encoding="utf-8"))
