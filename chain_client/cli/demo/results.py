"""What the demo ends with."""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean
from textwrap import wrap

from chain_client.cli.common.output import note, report
from chain_client.cli.demo.assets import Text
from chain_client.cli.demo.launcher import Outcome
from chain_client.errors import UserError
from chain_client.observe.chart import chart

_PROMPT = "The function "
_SAMPLE_BYTES = 200


def show(outcome: Outcome, text: Text, *, kept: bool, as_json: bool) -> None:
    note("The run has finished. Trying the model.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # on so small a model, more only wait for each other
    from trainer.models.generate import mean_loss, sample_tokens

    checkpoint = outcome.clients[0].checkpoint
    curve = {step: fmean(losses) for step, losses in sorted(outcome.losses.items())}
    held_out = mean_loss(checkpoint, text.held_out)
    written = bytes(sample_tokens(checkpoint, list(_PROMPT.encode()), _SAMPLE_BYTES, temperature=0.7))
    sample = _PROMPT + written.decode(errors="replace")
    identical = len({client.weights_hash for client in outcome.clients}) == 1

    def lines() -> Iterator[str]:
        yield ""
        yield f"Training loss in nats a byte, over {outcome.epochs} epoch{'s' * (outcome.epochs != 1)}"
        yield from chart(curve, plain=not (sys.stdout.encoding or "").lower().startswith("utf"))
        yield ""
        yield f"Held-out loss: {held_out:.3f} (byte frequencies alone give {text.frequency_loss:.3f})"
        for client in outcome.clients:
            yield f"{client.name}: weights {client.weights_hash[:16]}, {client.witnesses} witnesses landed"
        yield f"The clients' weights are {'identical' if identical else 'different'}."
        yield ""
        yield "Text sample:"
        yield from wrap(" ".join(sample.split()), 78, initial_indent="  ", subsequent_indent="  ")
        yield ""
        yield f"The model is in {checkpoint}" if kept else "To keep the model, pass --out DIR."

    document = {
        "epochs": outcome.epochs,
        "losses": [{"step": step, "loss": loss} for step, loss in curve.items()],
        "held_out_loss": held_out,
        "frequency_loss": text.frequency_loss,
        "clients": [asdict(c) | {"checkpoint": c.checkpoint if kept else None} for c in outcome.clients],
        "sample": sample,
    }
    report(as_json, document, lines())
    if not identical:
        raise UserError(
            "the clients ended with different weights; run again with --out DIR and read their logs"
        )
