"""The demo's final report."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean
from textwrap import wrap

from rich.console import Console

from chain_client.cli.common.output import note, report
from chain_client.cli.demo.assets import Text
from chain_client.cli.demo.launcher import DemoResult
from chain_client.errors import UserError
from chain_client.observe.chart import chart

_PROMPT = "The function "
_SAMPLE_BYTES = 200


def show(result: DemoResult, text: Text, *, kept: bool, as_json: bool) -> None:
    note("The run has finished. Trying the model.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # more threads are slower on so small a model
    from trainer.generate import mean_loss, sample_tokens

    checkpoint = result.clients[0].checkpoint
    curve = {step: fmean(losses) for step, losses in sorted(result.losses.items())}
    loss = mean_loss(checkpoint, text.held_out)
    written = bytes(sample_tokens(checkpoint, list(_PROMPT.encode()), _SAMPLE_BYTES, temperature=0.7))
    sample = _PROMPT + written.decode(errors="replace")
    identical = len({client.weights_hash for client in result.clients}) == 1

    def lines() -> Iterator[str]:
        yield ""
        yield f"Training loss in nats per byte, over {result.epochs} epoch{'s' * (result.epochs != 1)}"
        yield from chart(curve, plain=Console().options.ascii_only)
        yield ""
        yield f"Validation loss: {loss:.3f} (byte frequencies alone give {text.frequency_loss:.3f})"
        for client in result.clients:
            yield f"{client.name}: weights {client.weights_hash[:16]}, {client.witnesses} witnesses landed"
        yield f"The clients' weights are {'identical' if identical else 'different'}."
        yield ""
        yield "Text sample:"
        yield from wrap(" ".join(sample.split()), 78, initial_indent="  ", subsequent_indent="  ")
        yield ""
        yield f"The model is in {checkpoint}" if kept else "To keep the model, pass --out DIR."

    document = {
        "epochs": result.epochs,
        "losses": [{"step": step, "loss": loss} for step, loss in curve.items()],
        "held_out_loss": loss,
        "frequency_loss": text.frequency_loss,
        "clients": [asdict(c) | {"checkpoint": c.checkpoint if kept else None} for c in result.clients],
        "sample": sample,
    }
    report(as_json, document, lines())
    if not identical:
        raise UserError(
            "the clients ended with different weights; run again with --out DIR and read their logs"
        )
