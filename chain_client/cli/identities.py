"""The commands for a peer key that stays the same from run to run."""

import os
from pathlib import Path
from typing import Annotated

import typer
from solders.keypair import Keypair

from chain_client.chain.wallet import write_secret
from chain_client.cli.options import Json
from chain_client.cli.output import aligned, note, report
from chain_client.errors import UserError

ShowSecret = Annotated[bool, typer.Option("--show-secret", help="Print the secret key too.")]


def create_static_p2p_identity(
    path: Annotated[Path, typer.Argument(help="Where to write it. Must not exist.", readable=False)],
    show_secret: ShowSecret = False,
    as_json: Json = False,
) -> None:
    """Make a peer key for `train -i`, and print its public half."""
    identity = Keypair()
    write_secret(path, identity.secret(), "may hold a key")
    note(f"Wrote {path}. Keep it secret: whoever has it can speak to peers in this client's name.")
    _show(identity, show_secret, as_json)


def show_static_p2p_identity(
    path: Annotated[
        Path | None, typer.Argument(help="The key file. Otherwise RAW_IDENTITY_SECRET_KEY.", readable=False)
    ] = None,
    show_secret: ShowSecret = False,
    as_json: Json = False,
) -> None:
    """Print the public half of a peer key."""
    from chain_client.swarm.identity import given_identity

    identity = given_identity(path, None if path else os.environ.get("RAW_IDENTITY_SECRET_KEY"))
    if identity is None:
        raise UserError("there is no peer key to show; name its file, or set RAW_IDENTITY_SECRET_KEY")
    _show(identity, show_secret, as_json)


def _show(identity: Keypair, show_secret: bool, as_json: bool) -> None:
    public, secret = bytes(identity.pubkey()).hex(), identity.secret().hex() if show_secret else None
    report(
        as_json,
        {"public_key": public, "secret_key": secret},
        aligned({"Public key": public, "Secret key": secret}),
    )
