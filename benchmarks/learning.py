"""Loss against tokens: two real clients beside AdamW in one process, on the same model, samples and rate.

python -m benchmarks.learning [--steps 400] [--plot docs/learning.png]
"""

import argparse
from statistics import fmean

import matplotlib.pyplot as plt
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.runs import testbed
from chain_client.cli.demo.assets import SAMPLES_PER_CLIENT, SEQ_LEN
from chain_client.protocol.lr_schedule import scheduled_rate
from tests.e2e.harness import PATIENT
from trainer.data import LocalTokens

BATCH = 2 * SAMPLES_PER_CLIENT
SMOOTHING = 10  # steps


def loss_of(model, batch):
    tokens = torch.tensor(batch.input_ids).long()
    return model(tokens, labels=tokens).loss


def train_with_adamw(folder, schedule, steps):
    model, samples = (
        AutoModelForCausalLM.from_pretrained(folder / "model"),
        LocalTokens(folder / "data", SEQ_LEN, 256),
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0), []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = scheduled_rate(schedule, step + 1)
        loss = loss_of(model, samples.read(step * BATCH, (step + 1) * BATCH - 1))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def plot(curves, frequency_loss, path):
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, losses in curves.items():
        smooth = np.convolve(losses, np.ones(SMOOTHING) / SMOOTHING, "valid")
        axes.plot((np.arange(len(smooth)) + SMOOTHING / 2) * BATCH * SEQ_LEN / 1000, smooth, label=name)
    axes.axhline(frequency_loss, color="grey", linestyle=":", label="Byte frequencies alone")
    axes.set(xlabel="Thousands of tokens", ylabel=f"Training loss, mean of {SMOOTHING} steps")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", default="docs/learning.png")
    options = parser.parse_args()
    torch.set_num_threads(1)

    with testbed(speed=50) as run:
        run.create_run(clients=2, steps=options.steps, **PATIENT)
        clients = [run.client().start() for _ in range(2)]
        swarm = AutoModelForCausalLM.from_pretrained(run.finish(*clients))
        losses = [[event["loss"] for event in client.events("Trained")] for client in clients]
        adamw, adamw_losses = train_with_adamw(
            run.folder, run.state().coordinator.llm.lr_schedule, options.steps
        )

    curves = {
        "Two clients, 1-bit DisTrO": list(map(fmean, zip(*losses, strict=True))),
        "One process, AdamW": adamw_losses,
    }
    plot(curves, run.text.frequency_loss, options.plot)
    for name, model in zip(curves, (swarm, adamw), strict=True):
        print(f"{name}: validation loss {loss_of(model, run.text.held_out).item():.3f}")


if __name__ == "__main__":
    main()
