"""Amounts of SOL, and whether a wallet has enough."""

from decimal import Decimal, InvalidOperation
from fractions import Fraction

from solders.pubkey import Pubkey

from chain_client.chain.connection import Connection
from chain_client.chain.errors import InsufficientFunds
from chain_client.errors import UserError

LAMPORTS_PER_SOL = 10**9
SIGNATURE_FEE = 5000
_MOST_LAMPORTS = 2**64 - 1


def parse_sol(text: str) -> int:
    """Lamports, exactly: nothing is rounded."""
    try:
        amount = Decimal(text)
    except InvalidOperation:
        amount = Decimal("NaN")
    if not amount.is_finite() or amount <= 0:
        raise UserError(f"{text!r} is not an amount of SOL; give a number above 0, such as 2 or 0.5")
    if amount > Decimal(_MOST_LAMPORTS).scaleb(-9):
        raise UserError(f"no account can hold {text} SOL; give at most {format_sol(_MOST_LAMPORTS)}")
    if amount.adjusted() < -9 or (lamports := Fraction(amount) * LAMPORTS_PER_SOL).denominator != 1:
        raise UserError(f"{text} SOL is not a whole number of lamports; give at most nine decimals")
    return int(lamports)


def format_sol(lamports: int) -> str:
    whole, fraction = divmod(lamports, LAMPORTS_PER_SOL)
    return f"{whole}.{fraction:09}".rstrip("0").rstrip(".") + " SOL"


async def require_funds(connection: Connection, wallet: Pubkey, lamports: int, purpose: str) -> int:
    """Returns the balance if the wallet can spend `lamports` and keep the rent that it must itself hold."""
    balance = await connection.balance(wallet)
    needed = lamports + await connection.rent(0)
    if balance < needed:
        raise too_poor(wallet, f"has {format_sol(balance)}, and {purpose} needs {format_sol(needed)}")
    return balance


def too_poor(wallet: Pubkey, shortfall: str) -> InsufficientFunds:
    return InsufficientFunds(
        f"the wallet {wallet} {shortfall}; send it SOL, or on a test network run `chain-client airdrop 2`"
    )
