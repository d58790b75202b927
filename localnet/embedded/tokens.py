"""The SPL Token programs' accounts, in the JSON that Solana gives them."""

import struct
from collections.abc import Sequence
from typing import Any

from solders.account import Account
from solders.pubkey import Pubkey

from localnet.embedded.accounts import Accounts

PROGRAMS = {
    Pubkey.from_string("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA"): "spl-token",
    Pubkey.from_string("TokenzQdBNbLqP5VEhdkAS6EPFLC1PHnBqCXEpPxuEb"): "spl-token-2022",
}
# An optional field is a u32 tag, then the value.
_MINT = struct.Struct("<I32sQB?I32s")  # authority?, supply, decimals, initialized, freeze authority?
# mint, owner, amount, delegate?, state, native reserve?, delegated amount, close authority?
_TOKEN_ACCOUNT = struct.Struct("<32s32sQI32sBIQQI32s")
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
    fields = _unpack(account, _MINT, _MINT_TAG)
    if fields is None:
        return None
    has_authority, authority, supply, decimals, initialized, can_freeze, freezer = fields
    if not initialized:
        return None
    return {
        "mintAuthority": str(Pubkey(authority)) if has_authority else None,
        "supply": str(supply),
        "decimals": decimals,
        "isInitialized": True,
        "freezeAuthority": str(Pubkey(freezer)) if can_freeze else None,
    }


def parse_token_account(account: Account | None, accounts: Accounts) -> dict[str, Any] | None:
    fields = _unpack(account, _TOKEN_ACCOUNT, _TOKEN_ACCOUNT_TAG)
    if fields is None:
        return None
    mint, owner, units, has_delegate, delegate, state, native, _, delegated, has_closer, closer = fields
    parsed_mint = parse_mint(accounts.get(Pubkey(mint)))
    if not state or parsed_mint is None:
        return None
    decimals = parsed_mint["decimals"]
    info = {
        "mint": str(Pubkey(mint)),
        "owner": str(Pubkey(owner)),
        "tokenAmount": amount(units, decimals),
        "state": "initialized" if state == 1 else "frozen",
        "isNative": bool(native),
    }
    if has_delegate:
        info |= {"delegate": str(Pubkey(delegate)), "delegatedAmount": amount(delegated, decimals)}
    if has_closer:
        info["closeAuthority"] = str(Pubkey(closer))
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


def _unpack(account: Account | None, layout: struct.Struct, tag: bytes) -> tuple[Any, ...] | None:
    if account is None or account.owner not in PROGRAMS:
        return None
    data = account.data
    if len(data) == layout.size or data[_TOKEN_ACCOUNT.size : _TOKEN_ACCOUNT.size + 1] == tag:
        return layout.unpack_from(data)
    return None
