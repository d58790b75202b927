"""The fine-tuning guide as it is written, with the real model."""

import re

import pytest

from tests.e2e.harness import contents
from tests.guides import play

PATIENCE = 3000  # seconds


@pytest.mark.slow
@pytest.mark.timeout(PATIENCE + 60)
def test_two_clients_fine_tune_smollm2(start_network, tmp_path):
    printed = play("docs/fine-tuning.md", tmp_path, start_network(), patience=PATIENCE)
    print(printed)

    before, after = map(float, re.findall(r"(?m)^Validation loss ([\d.]+)", printed))
    assert after < before - 0.05
    ours, theirs = (contents(tmp_path / name / "tuned-step24") for name in ("owner", "friend"))
    assert "model.safetensors" in ours
    assert [name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)] == []
    continuation = re.search(r"(?m)^transformers writes: .A class definition(.*)", printed)[1]
    assert len(set(re.findall(r"[a-z]{2,}", continuation))) >= 4
