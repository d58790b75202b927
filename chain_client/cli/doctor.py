"""The `doctor` command."""

from contextlib import aclosing
from dataclasses import asdict
from functools import partial

import typer

from chain_client.chain.wallet import load_wallet
from chain_client.cli.options import Json, RunId
from chain_client.cli.output import say, say_json
from chain_client.cli.session import Chain, chain_command
from chain_client.cli.signals import run_until_signal
from chain_client.cli.train.options import ClientOptions


@chain_command
def doctor(chain: Chain, run_id: RunId, client: ClientOptions, as_json: Json = False) -> None:
    """Check that this machine and wallet can train a run, say what to mend, and estimate a day's fees."""
    from chain_client.node.checkup import Checkup, Finding, Verdict

    connection = chain.connect()
    settings = client.settings(connection.is_loopback)
    wallet = partial(load_wallet, chain.wallet)
    checkup = Checkup(connection, run_id, wallet, client.identity, chain.fees, settings)
    found: list[Finding] = []

    async def examine() -> None:
        async with aclosing(checkup.findings()) as findings:
            async for finding in findings:
                found.append(finding)
                if not as_json:
                    say(f"{finding.verdict:<8} {finding.check:<14} {finding.detail}")

    run_until_signal(examine())
    ready = all(finding.verdict is not Verdict.FAULT for finding in found)
    if as_json:
        checks = [asdict(finding) for finding in found]
        say_json({"ready": ready, "lamports_a_day": checkup.lamports_a_day, "checks": checks})
    if not ready:
        raise typer.Exit(1)
