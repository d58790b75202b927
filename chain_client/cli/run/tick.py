"""The transactions that clients usually send, sent by hand."""

import asyncio
from itertools import count as forever
from typing import Annotated

import typer

from chain_client.chain.programs.coordinator.run import Run, report_upload
from chain_client.chain.tx.sender import Sender
from chain_client.cli.common.options import Json, RunId, option
from chain_client.cli.common.output import note, report
from chain_client.cli.common.session import chain_command

_DAY_MS = 86_400_000


@chain_command
async def tick(
    sender: Sender,
    run_id: RunId,
    ms_interval: Annotated[int, option("Time between ticks.", "MS_INTERVAL", min=0, max=_DAY_MS)] = 1000,
    count: Annotated[int | None, option("Ticks to send. Default: until stopped.", "COUNT", min=0)] = None,
    as_json: Json = False,
) -> None:
    """Advance a run's state machine by hand, which clients otherwise do. Each tick costs a fee."""
    run, signatures = await Run.find(sender.connection, run_id), []
    for number in forever() if count is None else range(count):
        await asyncio.sleep(ms_interval / 1000 if number else 0)
        signature = await sender.send([run.tick(sender.payer.pubkey())])
        note(f"Ticked in transaction {signature}.")
        signatures += [signature] if count else []
    state = (await run.read()).state.coordinator.run_state
    document = {"run_id": run_id, "state": state, "signatures": signatures}
    report(as_json, document, [f"Run {run_id!r} is {state}."])


@chain_command
async def checkpoint(
    sender: Sender,
    run_id: RunId,
    repo: Annotated[str, typer.Option(envvar="REPO", help="The Hugging Face repository.")],
    revision: Annotated[str | None, typer.Option(envvar="REVISION", help="The commit or branch.")] = None,
    as_json: Json = False,
) -> None:
    """Record on chain where a checkpoint was uploaded. Only a client in the current epoch may do so."""
    signature = await report_upload(sender, run_id, repo, revision)
    document = {"run_id": run_id, "repo": repo, "revision": revision, "signature": signature}
    report(as_json, document, [f"Run {run_id!r} now points at {repo}.", str(signature)])
