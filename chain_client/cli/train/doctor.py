"""The `doctor` command."""

from contextlib import aclosing
from dataclasses import asdict
from functools import partial

import typer

from chain_client.chain.wallet import load_wallet
from chain_client.cli.common.options import Json, RunId
from chain_client.cli.common.output import say, say_json
from chain_client.cli.common.session import Chain, chain_command
from chain_client.cli.common.signals import run_until_signal
from chain_client.cli.train.options.client import ClientOptions


@chain_command
def doctor(chain: Chain, run_id: RunId, client: ClientOptions, as_json: Json = False) -> None:
    """Check that this machine and wallet can train a run, say what to mend, and estimate a day's fees."""
    from chain_client.doctor import CheckResult, CheckStatus, Doctor

    connection = chain.connect()
    settings = client.settings(connection.is_loopback)
    wallet = partial(load_wallet, chain.wallet)
    checkup = Doctor(connection, run_id, wallet, client.identity, chain.fees, settings)
    found: list[CheckResult] = []

    async def examine() -> None:
        async with aclosing(checkup.findings()) as findings:
            async for finding in findings:
                found.append(finding)
                if not as_json:
                    say(f"{finding.verdict:<8} {finding.check:<14} {finding.detail}")

    run_until_signal(examine())
    ready = all(finding.verdict is not CheckStatus.FAULT for finding in found)
    if as_json:
        checks = [asdict(finding) for finding in found]
        say_json({"ready": ready, "lamports_a_day": checkup.lamports_a_day, "checks": checks})
    if not ready:
        raise typer.Exit(1)
