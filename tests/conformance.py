"""Upstream's test vectors, read in place. A test that needs an absent one is skipped."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("CONFORMANCE_DIR", Path(__file__).parents[2] / "shared" / "conformance"))


def path(name):
    found = ROOT / name
    if not found.exists():
        pytest.skip(f"no {name}: set CONFORMANCE_DIR to the vectors' folder", allow_module_level=True)
    return found


def load(name):
    return json.loads(path(name).read_text(encoding="utf-8"))
