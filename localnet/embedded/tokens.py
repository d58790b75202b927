"""The SPL Token programs' accounts, in the JSON that Solana gives them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from solders.account import Account
from solders.pubkey import Pubkey
from solders.token.state import Mint, TokenAccount, TokenAccountState

from localnet.embedded.accounts import Accounts

PROGRAMS = {
    Pubkey.from_string("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA"): "spl-token",
    Pubkey.from_string("TokenzQdBNbLqP5VEhdkAS6EPFLC1PHnBqCXEpPxuEb"): "spl-token-2022",
}
_State = TypeVar("_State", Mint, TokenAccount)
_MINT_BYTES, _TOKEN_ACCOUNT_BYTES = 82, 165
# With extensions, both kinds are padded to a token account's size and followed by one of these.
_MINT_TAG, _TOKEN_ACCOUNT_TAG = b"\x01", b"\x02"


def amount(units: int, decimals: int) -> dict[str, Any]:
    whole, fraction = divmod(units, 10**decimals)
    return {
        "amount": str(units),
        "decimals": decimals,
        "uiAmount": units / 10**decimals,
        "uiAmountString": f"{whole}.{fraction:0{decimals}}".rstrip("0").rstrip("."),
    }


def parse_mint(account: Account | None) -> dict[str, Any] | None:
    mint = _unpack(account, Mint, _MINT_BYTES, _MINT_TAG)
    if mint is None:
        return None
    return {
        "mintAuthority": mint.mint_authority and str(mint.mint_authority),
        "supply": str(mint.supply),
        "decimals": mint.decimals,
        "isInitialized": True,
        "freezeAuthority": mint.freeze_authority and str(mint.freeze_authority),
    }


def parse_token_account(account: Account | None, accounts: Accounts) -> dict[str, Any] | None:
    tokens = _unpack(account, TokenAccount, _TOKEN_ACCOUNT_BYTES, _TOKEN_ACCOUNT_TAG)
    if tokens is None or (mint := parse_mint(accounts.get(tokens.mint))) is None:
        return None
    info = {
        "mint": str(tokens.mint),
        "owner": str(tokens.owner),
        "tokenAmount": amount(tokens.amount, mint["decimals"]),
        "state": "frozen" if tokens.state == TokenAccountState.Frozen else "initialized",
        "isNative": tokens.is_native is not None,
    }
    if tokens.delegate:
        info["delegate"] = str(tokens.delegate)
        info["delegatedAmount"] = amount(tokens.delegated_amount, mint["decimals"])
    if tokens.close_authority:
        info["closeAuthority"] = str(tokens.close_authority)
    return info


def balances(keys: Sequence[Pubkey], accounts: Accounts) -> list[dict[str, Any]]:
    """The token balances among a transaction's accounts."""
    if PROGRAMS.keys().isdisjoint(keys):
        return []
    return [
        {
            "accountIndex": index,
            "mint": info["mint"],
            "owner": info["owner"],
            "programId": str(account.owner),
            "uiTokenAmount": info["tokenAmount"],
        }
        for index, account in enumerate(map(accounts.get, keys))
        if account and (info := parse_token_account(account, accounts))
    ]


def _unpack(account: Account | None, kind: type[_State], size: int, tag: bytes) -> _State | None:
    if account is None or account.owner not in PROGRAMS:
        return None
    if len(account.data) == size or account.data.startswith(tag, _TOKEN_ACCOUNT_BYTES):
        with suppress(ValueError):  # it is not initialized
            return kind.from_bytes(account.data[:size])
    return None
