"""The `doctor` command."""

from contextlib import aclosing
from dataclasses import asdict
from functools import partial

import typer

from chain_client.chain.wallet import load_wallet
from chain_client.cli.common.options import Json, RunId
from chain_client.cli.common.output import say, say_json
from chain_client.cli.common.session import ChainOptions, chain_command
from chain_client.cli.common.signals import run_until_signal
from chain_client.cli.train.options.client import ClientOptions


@chain_command
def doctor(chain: ChainOptions, run_id: RunId, client: ClientOptions, as_json: Json = False) -> None:
    """Check that this machine and wallet can train a run, say what to fix, and estimate a day's fees."""
    from chain_client.doctor import CheckResult, CheckStatus, Doctor

    connection = chain.connect()
    settings = client.settings(connection.is_loopback)
    wallet = partial(load_wallet, chain.wallet)
    doctor = Doctor(connection, run_id, wallet, client.identity, chain.fees, settings)
    found: list[CheckResult] = []

    async def run_checks() -> None:
        async with aclosing(doctor.results()) as results:
            async for result in results:
                found.append(result)
                if not as_json:
                    say(f"{result.verdict:<8} {result.check:<14} {result.detail}")

    run_until_signal(run_checks())
    ready = all(result.verdict is not CheckStatus.FAILED for result in found)
    if as_json:
        say_json(
            {"ready": ready, "lamports_a_day": doctor.lamports_a_day, "checks": list(map(asdict, found))}
        )
    if not ready:
        raise typer.Exit(1)
