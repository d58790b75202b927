"""Random operations on two pools and two paid runs, honest and not, against the rules in `books`."""

import random
from collections import Counter

import pytest

from tests.localnet.programs.books import MAX, Books, Holding, PoolBook, RunBook
from tests.localnet.programs.harness import OK, with_account
from tests.localnet.programs.paid_runs import PaidRun
from tests.localnet.programs.pools import Pool
from tests.localnet.programs.tokens import TOKEN, Token, units

STEPS = 600


class Economy:
    """Everyone has every kind of account, so that a swapped one passes as many checks as it can."""

    def __init__(self, chain, seed):
        self.chain, self.rng, self.books = chain, random.Random(seed), Books()
        self.scale = self.rng.choice([1000, 2**40]) if seed else 2**55
        self.people = [chain.signer().pubkey() for _ in range(4)]
        gold, silver = self.tokens = Token(chain), Token(chain)
        self.pools = [Pool(chain, 1, gold, silver), Pool(chain, 2, gold, self.rng.choice(self.tokens))]
        self.runs = [PaidRun(chain, index, b"run %d" % index, silver).open() for index in (1, 2)]
        for pool, authority in zip(self.pools, self.people, strict=False):
            pool.authority = authority
            self.books.pools[pool.open(MAX).address] = PoolBook(authority, gold.mint, MAX)
            for user in self.people:
                chain.do(pool.lender_create(user))
                self.books.records[pool.lender(user)] = pool.address, user
        for run in self.runs:
            self.books.runs[run.treasury] = RunBook(run.address, silver.mint)
            for user in self.people:
                chain.do(run.participant_create(user))
                self.books.records[run.participant(user)] = run.treasury, user
        for token in self.tokens:
            for owner in [*self.people, *self.books.pools, *self.books.runs]:
                amount = 20 * self.scale if owner in self.people else 0
                self.books.holdings[token.give(owner, amount)] = Holding(token.mint, owner, amount)
                self.books.holdings[token.second_account(owner)] = Holding(token.mint, owner, 0)
        self.kinds = [
            self.people,
            list(self.books.holdings),
            [*self.books.pools, *self.books.runs],
            list(self.books.records),
            [run.address for run in self.runs],
            [token.mint for token in self.tokens],
        ]

    def amount(self, limit):
        """Often at the limit, or one past it."""
        limit = max(limit, 0)
        return self.rng.choice([0, limit, limit + 1, MAX, *(self.rng.randint(0, limit) for _ in range(4))])

    def operation(self):
        """A rule, the honest instruction for it, and its argument."""
        rng, books = self.rng, self.books
        user, pool, run = rng.choice(self.people), rng.choice(self.pools), rng.choice(self.runs)
        book = books.pools[pool.address]
        match rng.choices(
            ["update", "claimable", "deposit", "extract", "share", "points"], [1, 1, 3, 2, 4, 4]
        ):
            case ["update"]:
                changes = min(MAX, book.deposits.total() + self.amount(9 * self.scale)), rng.random() < 0.2
                return books.update, pool.update(*changes), changes
            case ["claimable"]:
                return books.claimable, pool.claimable(), None
            case ["deposit"]:
                amount = self.amount(min(self.scale, book.cap - book.deposits.total()))
                return books.deposit, pool.deposit(user, amount), amount
            case ["extract"]:
                amount = self.amount(books.holdings[pool.vault].amount)
                return books.extract, pool.extract(amount), amount
            case ["share"]:
                is_paying = book.reward and book.deposits.total()
                amount = self.amount(books.share_left(pool.address, user) if is_paying else 0)
                return books.claim_share, pool.claim(user, amount), amount
            case _:
                book = books.runs[run.treasury]
                points = self.amount(book.earned[user] - book.claims[user])
                return books.claim_points, run.claim(user, points), points

    def spoil(self, call):
        rng = self.rng
        signer, index = call.accounts[0].pubkey, rng.randrange(len(keys_of(call)))
        if rng.random() < 0.4:  # a thief signs, and names its own token account
            thief = rng.choice(self.people)
            own = {token.account(signer): token.account(thief) for token in self.tokens}
            return with_account(with_account(call, 0, thief), 1, own.get(call.accounts[1].pubkey))
        kind = next(kind for kind in self.kinds if call.accounts[index].pubkey in kind)
        if index and rng.random() < 0.1:
            kind = rng.choice(self.kinds[1:])
        return with_account(call, index, rng.choice(kind))

    def fund_and_earn(self):
        rng, run, user = self.rng, self.rng.choice(self.runs), self.rng.choice(self.people)
        earned = self.books.runs[run.treasury].earned
        earned[user] += rng.randrange(self.scale)
        run.set_roster(earned.items())

        token, amount = rng.choice(self.tokens), rng.randrange(self.scale)
        call = token.transfer(user, token.account(rng.choice(self.kinds[2])), amount)
        assert (self.chain.send(call).result == OK) == self.books.transfer(keys_of(call), amount)

    def balances(self):
        return {account: units(self.chain, account) for account in self.books.holdings}

    def supplies(self, balances):
        supplies = Counter()
        for account, amount in balances.items():
            supplies[self.books.holdings[account].mint] += amount
        return supplies


def keys_of(call):
    return [account.pubkey for account in call.accounts if account.pubkey != TOKEN]


@pytest.mark.parametrize("seed", range(3))
def test_no_token_is_made_lost_or_taken_by_a_stranger(chain, seed):
    economy = Economy(chain, seed)
    rng, books, seen = economy.rng, economy.books, set()
    minted = economy.supplies(economy.balances())
    for step in range(STEPS):
        if step % 4 == 0:
            economy.fund_and_earn()
        rule, call, argument = economy.operation()
        while rng.random() < 0.45:
            call = economy.spoil(call)
        if rng.random() < 0.05:
            call = with_account(call, 0, flags="")

        allowed = call.accounts[0].is_signer and rule(keys_of(call), argument)
        outcome, balances = chain.send(call), economy.balances()
        assert (outcome.result == OK) == allowed, (step, rule.__name__, outcome)
        assert economy.supplies(balances) == minted
        assert balances == {account: holding.amount for account, holding in books.holdings.items()}
        if argument != 0:
            seen.add((rule.__name__, allowed))

    assert len(seen) == 6 * 2, "each rule must have been both kept and broken"
    for pool in economy.pools:
        book = books.pools[pool.address]
        totals = [book.deposits.total(), book.extracted, book.claims.total()]
        assert [pool["deposited"], pool["extracted"], pool["claimed"]] == totals
    for run in economy.runs:
        assert run.claimed() == (books.runs[run.treasury].claims.total(),) * 2
