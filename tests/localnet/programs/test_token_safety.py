"""Random operations on two pools and two paid runs, honest and not, against the rules in `token_model`."""

import random
from collections import Counter

import pytest

from tests.localnet.programs.harness import OK, with_account
from tests.localnet.programs.paid_runs import PaidRun
from tests.localnet.programs.pools import Pool
from tests.localnet.programs.token_model import MAX, Holding, PoolModel, RunModel, TokenModel
from tests.localnet.programs.tokens import TOKEN, Token, units

STEPS = 600


class Economy:
    """Everyone has every kind of account, so that a swapped one passes as many checks as it can."""

    def __init__(self, chain, seed):
        self.chain, self.rng, self.model = chain, random.Random(seed), TokenModel()
        self.scale = self.rng.choice([1000, 2**40]) if seed else 2**55
        self.people = [chain.signer().pubkey() for _ in range(4)]
        gold, silver = self.tokens = Token(chain), Token(chain)
        self.pools = [Pool(chain, 1, gold, silver), Pool(chain, 2, gold, self.rng.choice(self.tokens))]
        self.runs = [PaidRun(chain, index, b"run %d" % index, silver).open() for index in (1, 2)]
        for pool, authority in zip(self.pools, self.people, strict=False):
            pool.authority = authority
            self.model.pools[pool.open(MAX).address] = PoolModel(authority, gold.mint, MAX)
            for user in self.people:
                chain.do(pool.lender_create(user))
                self.model.records[pool.lender(user)] = pool.address, user
        for run in self.runs:
            self.model.runs[run.treasury] = RunModel(run.address, silver.mint)
            for user in self.people:
                chain.do(run.participant_create(user))
                self.model.records[run.participant(user)] = run.treasury, user
        for token in self.tokens:
            for owner in [*self.people, *self.model.pools, *self.model.runs]:
                amount = 20 * self.scale if owner in self.people else 0
                self.model.holdings[token.give(owner, amount)] = Holding(token.mint, owner, amount)
                self.model.holdings[token.second_account(owner)] = Holding(token.mint, owner, 0)
        self.kinds = [
            self.people,
            list(self.model.holdings),
            [*self.model.pools, *self.model.runs],
            list(self.model.records),
            [run.address for run in self.runs],
            [token.mint for token in self.tokens],
        ]

    def amount(self, limit):
        """Often at the limit, or one past it."""
        limit = max(limit, 0)
        return self.rng.choice([0, limit, limit + 1, MAX, *(self.rng.randint(0, limit) for _ in range(4))])

    def operation(self):
        """A rule, the honest instruction for it, and its argument."""
        rng, model = self.rng, self.model
        user, pool, run = rng.choice(self.people), rng.choice(self.pools), rng.choice(self.runs)
        expected = model.pools[pool.address]
        match rng.choices(
            ["update", "claimable", "deposit", "extract", "share", "points"], [1, 1, 3, 2, 4, 4]
        ):
            case ["update"]:
                changes = (
                    min(MAX, expected.deposits.total() + self.amount(9 * self.scale)),
                    rng.random() < 0.2,
                )
                return model.update, pool.update(*changes), changes
            case ["claimable"]:
                return model.claimable, pool.claimable(), None
            case ["deposit"]:
                amount = self.amount(min(self.scale, expected.cap - expected.deposits.total()))
                return model.deposit, pool.deposit(user, amount), amount
            case ["extract"]:
                amount = self.amount(model.holdings[pool.vault].amount)
                return model.extract, pool.extract(amount), amount
            case ["share"]:
                is_paying = expected.reward and expected.deposits.total()
                amount = self.amount(model.share_left(pool.address, user) if is_paying else 0)
                return model.claim_share, pool.claim(user, amount), amount
            case _:
                expected = model.runs[run.treasury]
                points = self.amount(expected.earned[user] - expected.claims[user])
                return model.claim_points, run.claim(user, points), points

    def corrupt(self, call):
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
        earned = self.model.runs[run.treasury].earned
        earned[user] += rng.randrange(self.scale)
        run.set_roster(earned.items())

        token, amount = rng.choice(self.tokens), rng.randrange(self.scale)
        call = token.transfer(user, token.account(rng.choice(self.kinds[2])), amount)
        assert (self.chain.send(call).result == OK) == self.model.transfer(keys_of(call), amount)

    def balances(self):
        return {account: units(self.chain, account) for account in self.model.holdings}

    def supplies(self, balances):
        supplies = Counter()
        for account, amount in balances.items():
            supplies[self.model.holdings[account].mint] += amount
        return supplies


def keys_of(call):
    return [account.pubkey for account in call.accounts if account.pubkey != TOKEN]


@pytest.mark.parametrize("seed", range(3))
def test_no_token_is_made_lost_or_taken_by_a_stranger(chain, seed):
    economy = Economy(chain, seed)
    rng, model, seen = economy.rng, economy.model, set()
    minted = economy.supplies(economy.balances())
    for step in range(STEPS):
        if step % 4 == 0:
            economy.fund_and_earn()
        rule, call, argument = economy.operation()
        while rng.random() < 0.45:
            call = economy.corrupt(call)
        if rng.random() < 0.05:
            call = with_account(call, 0, flags="")

        allowed = call.accounts[0].is_signer and rule(keys_of(call), argument)
        outcome, balances = chain.send(call), economy.balances()
        assert (outcome.result == OK) == allowed, (step, rule.__name__, outcome)
        assert economy.supplies(balances) == minted
        assert balances == {account: holding.amount for account, holding in model.holdings.items()}
        if argument != 0:
            seen.add((rule.__name__, allowed))

    assert len(seen) == 6 * 2, "each rule must have been both kept and broken"
    for pool in economy.pools:
        expected = model.pools[pool.address]
        totals = [expected.deposits.total(), expected.extracted, expected.claims.total()]
        assert [pool["deposited"], pool["extracted"], pool["claimed"]] == totals
    for run in economy.runs:
        assert run.claimed() == (model.runs[run.treasury].claims.total(),) * 2
