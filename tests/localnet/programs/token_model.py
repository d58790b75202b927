"""Who may move which tokens: the pool and the treasurer as plain Python, knowing nothing of bytes.

Each rule takes an instruction's account keys and its argument. It returns False if the instruction must
fail, and otherwise updates the model. The first key is the one that signed.
"""

from collections import Counter
from dataclasses import dataclass, field

from spl.token.instructions import get_associated_token_address as vault_of

MAX = 2**64 - 1


@dataclass
class Holding:
    mint: object
    owner: object
    amount: int


@dataclass
class PoolModel:
    authority: object
    collateral: object
    cap: int
    reward: object = None
    frozen: bool = False
    extracted: int = 0
    deposits: Counter = field(default_factory=Counter)
    claims: Counter = field(default_factory=Counter)


@dataclass
class RunModel:
    coordinator: object
    mint: object
    earned: Counter = field(default_factory=Counter)
    claims: Counter = field(default_factory=Counter)


class TokenModel:
    def __init__(self):
        self.holdings, self.pools, self.runs = {}, {}, {}
        self.records = {}  # a Lender's or a Participant's address -> (pool or run, user)

    def holds(self, account, owner, mint):
        holding = self.holdings.get(account)
        return holding is not None and (holding.owner, holding.mint) == (owner, mint)

    def connects(self, signer, own, pda, vault, mint):
        return self.holds(own, signer, mint) and vault == vault_of(pda, mint)

    def move(self, source, destination, amount):
        if self.holdings[source].amount < amount:
            return False
        self.holdings[source].amount -= amount
        self.holdings[destination].amount += amount
        return True

    def live_pool(self, address):
        pool = self.pools.get(address)
        return pool if pool and not pool.frozen else None

    def share_left(self, address, user):
        pool = self.pools[address]
        repaid = pool.claims.total() + self.holdings[vault_of(address, pool.reward)].amount
        return repaid * pool.deposits[user] // pool.deposits.total() - pool.claims[user]

    def update(self, keys, changes):
        signer, address = keys
        pool = self.pools.get(address)
        if not pool or signer != pool.authority:
            return False
        pool.cap, pool.frozen = changes
        return True

    def claimable(self, keys, _):
        signer, address, mint = keys
        pool, is_mint = self.live_pool(address), any(each.mint == mint for each in self.holdings.values())
        if not pool or signer != pool.authority or pool.reward or not is_mint:
            return False
        pool.reward = mint
        return True

    def deposit(self, keys, amount):
        user, own, address, vault, lender = keys
        pool = self.live_pool(address)
        if not pool or not self.connects(user, own, address, vault, pool.collateral):
            return False
        if self.records.get(lender) != (address, user) or pool.deposits.total() + amount > pool.cap:
            return False
        if moved := self.move(own, vault, amount):
            pool.deposits[user] += amount
        return moved

    def extract(self, keys, amount):
        signer, own, address, vault = keys
        pool = self.live_pool(address)
        if not pool or signer != pool.authority or not self.connects(*keys, pool.collateral):
            return False
        if moved := pool.extracted + amount <= MAX and self.move(vault, own, amount):
            pool.extracted += amount
        return moved

    def claim_share(self, keys, amount):
        user, own, address, vault, mint, lender = keys
        pool = self.live_pool(address)
        if not pool or mint != pool.reward or not self.connects(user, own, address, vault, mint):
            return False
        if self.records.get(lender) != (address, user) or not pool.deposits.total():
            return False
        if moved := amount <= self.share_left(address, user) and self.move(vault, own, amount):
            pool.claims[user] += amount
        return moved

    def claim_points(self, keys, points):
        user, own, address, vault, coordinator, participant = keys
        run = self.runs.get(address)
        if (
            not run
            or coordinator != run.coordinator
            or not self.connects(user, own, address, vault, run.mint)
        ):
            return False
        if self.records.get(participant) != (address, user):
            return False
        if moved := points <= run.earned[user] - run.claims[user] and self.move(vault, own, points):
            run.claims[user] += points
        return moved

    def transfer(self, keys, amount):
        source, destination, signer = keys
        return self.holds(source, signer, self.holdings[destination].mint) and self.move(*keys[:2], amount)
