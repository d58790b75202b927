"""Where a round's time goes: two clients train SmolLM2-135M with the chain's clock at real speed.

python -m benchmarks.round [--samples 6] [--rounds 3]
"""

import argparse
from statistics import fmean

import numpy as np

from benchmarks.runs import moment, testbed
from tests.e2e.harness import PATIENT
from trainer.models.hub_download import fetch_model

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEQ_LEN, VOCABULARY = 512, 49_152
FIRST_STEADY_STEP = 3  # the first that applies results
FIXED_WAIT = "the chain's fixed wait"


def parts_of(client, rival, step):
    def began(run_state, step):
        return moment(client.events("PhaseChanged", run_state=run_state, step=step)[0])

    (applied,), (trained,) = client.events("Applied", step=step - 2), client.events("Trained", step=step)
    both_trained = max(moment(trained), moment(rival.events("Trained", step=step)[0]))
    parts = {
        "forward and backward passes": trained["compute_seconds"],
        "applying the results": applied["seconds"],
        "lookahead, clipping and encoding": trained["seconds"] - trained["compute_seconds"],
        "waiting for the other client": both_trained - moment(trained),
        "announcing and witnessing": began("RoundWitness", step) - both_trained,
        FIXED_WAIT: began("RoundTrain", step + 1) - began("RoundWitness", step),
    }
    return parts | {
        "the rest": began("RoundTrain", step + 1) - began("RoundTrain", step) - sum(parts.values())
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8, help="for each client; aim at 60 s of compute")
    parser.add_argument("--rounds", type=int, default=3, help="steady rounds to measure")
    options = parser.parse_args()
    model, steps = fetch_model(MODEL), range(FIRST_STEADY_STEP, FIRST_STEADY_STEP + options.rounds)

    with testbed(speed=1) as run:
        sizes = dict.fromkeys(("global_batch_size_start", "global_batch_size_end"), 2 * options.samples)
        settings = {"max_seq_len": SEQ_LEN, "compression_chunk": 64, "base_lr": 1e-4, "repo_id": "./smol"}
        run.write_run(clients=2, steps=steps.stop + 1, **sizes, **settings, **PATIENT)
        (run.folder / "smol").symlink_to(model)
        tokens = np.random.default_rng(0).integers(
            0, VOCABULARY, (steps.stop + 3, 2 * options.samples, SEQ_LEN)
        )
        tokens.astype("<u2").tofile(run.folder / "data" / "text.ds")
        run.command("create-run", "--config-path", run.run_file, "--open", "--start")
        one, other = (run.client().start() for _ in range(2))
        for client in (one, other):
            client.wait_for("PhaseChanged", run_state="RoundTrain", step=steps.stop)
        rounds = [parts_of(*pair, step) for pair in ((one, other), (other, one)) for step in steps]

    means = {part: fmean(parts[part] for parts in rounds) for part in rounds[0]}
    whole, compute = sum(means.values()), next(iter(means.values()))
    for part, seconds in means.items():
        print(f"{part:<34}{seconds:7.2f} s {seconds / whole:7.1%}")
    print(f"{'a round':<34}{whole:7.2f} s")
    print(f"Without the fixed wait, the passes take {compute / (whole - means[FIXED_WAIT]):.1%}.")


if __name__ == "__main__":
    main()
