"""Two clients train a tiny random model of each family through the local network."""

import pytest

from tests.e2e.harness import PATIENT
from tests.trainer.engine import reference

ARCHITECTURES = {
    "llama": "HfLlama",
    "deepseek_v3": "HfDeepseek",
    "gemma3_text": "HfAuto",
    "gpt2": "HfAuto",
    "qwen3_moe": "Torchtitan",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_the_loss_falls_and_the_checkpoints_are_equal(testbed, family):
    model = reference.write_family(testbed.folder / family, family)
    testbed.create_run(
        clients=2, steps=14, architecture=ARCHITECTURES[family], repo_id=f"./{family}", **PATIENT
    )
    checkpoint = testbed.finish(testbed.client().start(), testbed.client().start())
    before, after = (
        reference.backward(reference.load(one), testbed.text.held_out)[0] for one in (model, checkpoint)
    )
    print(f"{family}: validation loss {before:.2f} -> {after:.2f}")
    assert after < before - 0.5
