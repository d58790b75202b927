"""A pool as scripts see it, in Python and in JSON.

Every amount is in whole tokens, like the amounts that scripts give, so that it can be passed straight back.
"""

from dataclasses import dataclass
from decimal import Decimal

from solders.pubkey import Pubkey

from chain_client.chain.amounts import to_decimal
from chain_client.chain.programs.mining_pool.state import Lender, Pool

_SHARE_DECIMALS = 9


@dataclass(frozen=True)
class PoolRewards:
    mint: Pubkey
    decimals: int
    paid_in: Decimal
    claimed: Decimal
    in_vault: Decimal


@dataclass(frozen=True)
class PoolInfo:
    index: int
    address: Pubkey
    authority: Pubkey
    mint: Pubkey
    decimals: int
    cap: Decimal
    deposited: Decimal
    room: Decimal
    extracted: Decimal
    in_vault: Decimal
    frozen: bool
    # None until claiming is enabled.
    rewards: PoolRewards | None
    # Whatever the authority wrote.
    metadata: bytes


@dataclass(frozen=True)
class Position:
    """One wallet's deposit and rewards. `claimable` is the part of `owed` that the pool can pay now."""

    wallet: Pubkey
    deposited: Decimal
    # Of all deposits: from 0 to 1, rounded down.
    share: Decimal
    claimed: Decimal
    owed: Decimal
    claimable: Decimal


def summarise(pool: Pool) -> PoolInfo:
    rewards = None
    if vault := pool.reward_vault:
        amounts = map(vault.mint.tokens, (pool.rewards, pool.claimed, vault.units))
        rewards = PoolRewards(vault.mint.address, vault.mint.decimals, *amounts)
    mint = pool.vault.mint
    return PoolInfo(
        pool.index,
        pool.address,
        pool.authority,
        mint.address,
        mint.decimals,
        cap=mint.tokens(pool.cap),
        deposited=mint.tokens(pool.deposited),
        room=mint.tokens(pool.room),
        extracted=mint.tokens(pool.extracted),
        in_vault=mint.tokens(pool.vault.units),
        frozen=pool.frozen,
        rewards=rewards,
        metadata=pool.metadata,
    )


def position(pool: Pool, lender: Lender) -> Position:
    share = lender.deposited * 10**_SHARE_DECIMALS // max(pool.deposited, lender.deposited, 1)
    reward = (pool.reward_vault or pool.vault).mint.tokens
    return Position(
        lender.wallet,
        deposited=pool.vault.mint.tokens(lender.deposited),
        share=to_decimal(share, _SHARE_DECIMALS),
        claimed=reward(lender.claimed),
        owed=reward(pool.owed(lender)),
        claimable=reward(pool.claimable(lender)),
    )
