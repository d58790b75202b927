"""Amounts of SOL, and whether a wallet has enough."""

from solders.pubkey import Pubkey

from chain_client.chain.amounts import format_amount, parse_amount
from chain_client.chain.errors import InsufficientFunds
from chain_client.chain.rpc.connection import Connection

LAMPORTS_PER_SOL = 10**9
SIGNATURE_FEE = 5000
_DECIMALS = 9


def parse_sol(text: str) -> int:
    return parse_amount(text, _DECIMALS)


def format_sol(lamports: int) -> str:
    return f"{format_amount(lamports, _DECIMALS)} SOL"


async def require_funds(connection: Connection, wallet: Pubkey, lamports: int, purpose: str) -> int:
    """Returns the balance if the wallet can spend `lamports` and keep the rent that it must itself hold."""
    balance = await connection.balance(wallet)
    needed = lamports + await connection.rent(0)
    if balance < needed:
        raise insufficient_funds(
            wallet, f"has {format_sol(balance)}, and {purpose} needs {format_sol(needed)}"
        )
    return balance


def insufficient_funds(wallet: Pubkey, shortfall: str) -> InsufficientFunds:
    return InsufficientFunds(
        f"the wallet {wallet} {shortfall}; send it SOL, or on a test network run `chain-client airdrop 2`"
    )
