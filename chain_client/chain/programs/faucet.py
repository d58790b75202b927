"""Test tokens for a local network, made with ordinary transactions, so that either back end will do.

The keys derive from public text. A token thus has one address on every local network, anyone can mint it,
and no process has to keep a secret for the next.
"""

from contextlib import suppress
from hashlib import sha256
from typing import Any

from solders.keypair import Keypair
from solders.pubkey import Pubkey
from solders.system_program import CreateAccountParams, create_account
from spl.token.constants import MINT_LEN, TOKEN_PROGRAM_ID
from spl.token.instructions import InitializeMintParams, MintToParams, initialize_mint, mint_to

from chain_client.chain.amounts import MAX_UNITS, Amount
from chain_client.chain.errors import ProgramError
from chain_client.chain.funds import LAMPORTS_PER_SOL
from chain_client.chain.programs.token import Mint, TokenAccount, read_mint, read_token_account
from chain_client.chain.rpc.connection import CONFIRMED, LOCAL_NETWORK, Connection
from chain_client.chain.tx.sender import Sender, airdrop
from chain_client.errors import UserError

DEFAULT_DECIMALS = 6


class Faucet:
    def __init__(self, sender: Sender, mint: Mint) -> None:
        self._sender = sender
        self.mint = mint

    @classmethod
    async def open(cls, connection: Connection, name: str, decimals: int | None = None) -> "Faucet":
        """Makes the token called `name`, unless the network has it already."""
        # The endpoint is checked first, so that no request goes to another machine.
        cluster = await connection.cluster_name() if connection.is_loopback else "not on this machine"
        if cluster != LOCAL_NETWORK:
            raise UserError(
                f"test tokens are for a local network, and {connection.endpoint} is {cluster}; "
                "start one with `chain-client localnet`, and name it with --rpc"
            )
        sender, key = Sender(connection, _key("authority")), _key(f"mint {name}")
        if await connection.balance(sender.payer.pubkey()) < LAMPORTS_PER_SOL:
            await airdrop(connection, sender.payer.pubkey(), 10 * LAMPORTS_PER_SOL)
        if (await connection.read(key.pubkey())).account is None:
            # Another command may make it first. If none did, the read below says so.
            with suppress(ProgramError):
                await _create_mint(sender, key, DEFAULT_DECIMALS if decimals is None else decimals)
        mint = await read_mint(connection, key.pubkey())
        if decimals not in (None, mint.decimals):
            raise UserError(
                f"the token {name!r} already has {mint.decimals} decimals; drop --decimals, "
                "or make another token with --token"
            )
        return cls(sender, mint)

    async def give(self, wallet: Pubkey, amount: Amount) -> TokenAccount:
        """Returns what the wallet then holds."""
        connection, authority = self._sender.connection, self._sender.payer.pubkey()
        units, account = self.mint.units(amount), await read_token_account(connection, wallet, self.mint)
        supply = await connection.call("getTokenSupply", str(self.mint.address), CONFIRMED, parse=_supply)
        if units > (left := MAX_UNITS - supply):
            raise UserError(
                f"only {self.mint.format(left)} more can ever be minted; give less, "
                "or make another token with --token"
            )
        minting = MintToParams(TOKEN_PROGRAM_ID, self.mint.address, account.address, authority, units)
        await self._sender.send([*account.create(authority), mint_to(minting)])
        return await read_token_account(connection, wallet, self.mint)


async def _create_mint(sender: Sender, key: Keypair, decimals: int) -> None:
    authority, address = sender.payer.pubkey(), key.pubkey()
    rent = await sender.connection.rent(MINT_LEN)
    allocation = CreateAccountParams(
        from_pubkey=authority, to_pubkey=address, lamports=rent, space=MINT_LEN, owner=TOKEN_PROGRAM_ID
    )
    initialization = initialize_mint(InitializeMintParams(decimals, TOKEN_PROGRAM_ID, address, authority))
    await sender.send([create_account(allocation), initialization], [key])


def _supply(result: Any) -> int:
    return int(str(result["value"]["amount"]))


def _key(purpose: str) -> Keypair:
    return Keypair.from_seed(sha256(f"chain-client test {purpose}".encode(errors="replace")).digest())
