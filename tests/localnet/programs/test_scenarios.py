"""Upstream's scenarios for the authorizer, the pool and the treasurer, on LiteSVM and through RPC."""

import secrets
import struct

import pytest

from tests.localnet.programs.authorizations import JOIN_SCOPE, Authorization
from tests.localnet.programs.harness import OK, SOL, option, with_account
from tests.localnet.programs.paid_runs import OVER_EARNED, PaidRun, blank_coordinator
from tests.localnet.programs.pools import FROZEN, OVER_CAP, OVER_SHARE, Pool
from tests.localnet.programs.runs import config
from tests.localnet.programs.tokens import INSUFFICIENT_FUNDS, Token

ADDRESS_IN_USE = 0  # the System program's

SETTINGS = {
    "warmup_time": 10,
    "cooldown_time": 88,
    "max_round_train_time": 15,
    "round_witness_time": 10,
    "epoch_time": 30,
    "init_min_clients": 1,
    "witness_nodes": 1,
    "batch_size_start": 1,
    "batch_size_end": 1,
    "extra_time": 10,
}
DUMMY_CHECKPOINT = b"\1" + bytes(64) + option(None)
DISTRO = b"\2" + option(None) + option(None) + struct.pack("<fHH?", 1.0, 1, 1, False)
MODEL = struct.pack("<BIIB", 0, 4096, 0, 0) + DUMMY_CHECKPOINT + bytes(2 + 21) + DISTRO


def new_index():
    """The network is shared, so indices and run ids are not those of upstream's tests."""
    return secrets.randbits(64)


def new_run_id():
    return secrets.token_hex(8).encode()


def new_run(chain):
    return PaidRun(chain, new_index(), new_run_id()).open()


@pytest.mark.parametrize("scope", [bytes(range(1, 8)), JOIN_SCOPE], ids=["upstream", "joining"])
def test_an_authorizations_full_cycle(connect, scope):
    chain = connect()
    run, payer, spill = new_run(chain), chain.wallet().pubkey(), chain.signer().pubkey()
    chain.do(run.run_update(config=config()))
    grantee, *d = (chain.signer().pubkey() for _ in range(51))
    grant = Authorization(payer, run.join_authority, grantee, scope)
    run.authorization = grant.address

    def allowed():
        people = grantee, d[1], d[3], d[40], d[45]
        results = [chain.send(run.join_run(chain.keypairs[person])).result for person in people]
        assert set(results) <= {OK, 2003}
        return [person for person, result in zip(people, results, strict=True) if result == OK]

    started = chain.now
    for call, result, active, delegates, size, valid_for in [
        (grant.create(), OK, False, [], 97, []),
        (grant.grantee_update(d[0:5]), OK, False, d[0:5], 257, []),
        (grant.grantee_update(d[10:30], clear=True), OK, False, d[10:30], 737, []),
        (grant.grantee_update(d[30:50]), OK, False, d[10:50], 1377, []),
        (grant.grantor_update(active=True), OK, True, d[10:50], 1377, [grantee, d[40], d[45]]),
        (grant.grantee_update(d[3:5], clear=True), OK, True, d[3:5], 161, [grantee, d[3]]),
        (grant.close(spill), 6000, True, d[3:5], 161, [grantee, d[3]]),
        (grant.grantor_update(active=False), OK, False, d[3:5], 161, []),
        (grant.close(spill), 6001, False, d[3:5], 161, []),
        (grant.grantee_update(clear=True), OK, False, [], 97, []),
    ]:
        assert chain.send(call).result == result
        data = chain.data(grant.address)
        updated = int.from_bytes(data[-8:], "little")
        assert (data, len(data)) == (grant.encoded(active, delegates, updated), size - 7 + len(scope))
        assert started <= updated <= chain.now or (updated == 0 and not active)
        assert chain.balance(grant.address) == chain.rent(len(data)) == 10 * SOL - chain.balance(payer)
        assert allowed() == (valid_for if scope == JOIN_SCOPE else [])

    chain.do(grant.close(spill))
    assert (chain.data(grant.address), chain.balance(spill)) == (None, chain.rent(len(data)))


def test_a_pools_cap_on_deposits(connect):
    chain = connect()
    pool = Pool(chain, new_index()).open()
    user = pool.new_lender(holding=99_999)
    for call, result, cap, deposited in [
        (pool.deposit(user, 1), OVER_CAP, 0, 0),
        (pool.update(cap=1), OK, 1, 0),
        (pool.deposit(user, 99_999), OVER_CAP, 1, 0),
        (pool.deposit(user, 1), OK, 1, 1),
        (pool.deposit(user, 1), OVER_CAP, 1, 1),
        (pool.update(cap=99_999), OK, 99_999, 1),
        (pool.deposit(user, 99_998), OK, 99_999, 99_999),
    ]:
        assert (chain.send(call).result, pool["cap"], pool["deposited"]) == (result, cap, deposited)
        assert pool.collateral.balance(pool.address) == deposited == 99_999 - pool.collateral.balance(user)


def test_a_pools_full_cycle(connect):
    chain = connect()
    pool = Pool(chain, new_index()).open(cap=1500)
    a, b, stranger = pool.new_lender(900), pool.new_lender(600), pool.new_lender()
    theft = with_account(with_account(pool.extract(1), 0, stranger), 1, pool.collateral.account(stranger))
    for call, result, vault in [
        (pool.deposit(a, 225), OK, 225),
        (pool.deposit(a, 675), OK, 900),
        (theft, 2003, 900),
        (pool.extract(900), OK, 0),
        (pool.deposit(b, 600), OK, 600),
        (pool.extract(600), OK, 0),
    ]:
        assert (chain.send(call).result, pool.collateral.balance(pool.address)) == (result, vault)
    assert pool.collateral.balance(pool.authority) == pool["extracted"] == 1500

    chain.do(pool.claimable())
    pool.pay_in(0)
    pool.reward.give(stranger, 42_000)
    for call, result, vault, claimed in [
        (pool.reward.transfer(stranger, pool.reward_vault, 21_000), OK, 21_000, [0, 0]),
        (pool.claim(a, 12_600), OK, 8400, [12_600, 0]),
        (pool.claim(a, 1), OVER_SHARE, 8400, [12_600, 0]),
        (pool.claim(b, 8400), OK, 0, [12_600, 8400]),
        (pool.reward.transfer(stranger, pool.reward_vault, 14_000), OK, 14_000, [12_600, 8400]),
        (pool.reward.transfer(stranger, pool.reward_vault, 7000), OK, 21_000, [12_600, 8400]),
        (pool.claim(a, 8400), OK, 12_600, [21_000, 8400]),
        (pool.claim(a, 4200), OK, 8400, [25_200, 8400]),
        (pool.claim(a, 1), OVER_SHARE, 8400, [25_200, 8400]),
        (pool.claim(b, 5600), OK, 2800, [25_200, 14_000]),
        (pool.claim(b, 2800), OK, 0, [25_200, 16_800]),
    ]:
        assert (chain.send(call).result, pool.reward.balance(pool.address)) == (result, vault)
        assert [pool.deposited_and_claimed(user)[1] for user in (a, b)] == claimed
        assert [pool.reward.balance(user) for user in (a, b)] == claimed


def test_a_pool_frozen_while_live(connect):
    chain = connect()
    pool = Pool(chain, new_index()).open(cap=99_999)
    user = pool.new_lender(holding=99_999)
    chain.do(pool.claimable())
    pool.pay_in(424_242)
    for calls, result, totals in [
        ([pool.deposit(user, 49_999)], OK, [49_999, 0, 0]),
        ([pool.claim(user, 212_121)], OK, [49_999, 0, 212_121]),
        ([pool.update(freeze=True)], OK, [49_999, 0, 212_121]),
        ([pool.extract(49_999), pool.deposit(user, 49_999)], FROZEN, [49_999, 0, 212_121]),
        ([pool.claim(user, 212_121)], FROZEN, [49_999, 0, 212_121]),
        ([pool.update(freeze=False), pool.extract(49_999)], OK, [49_999, 49_999, 212_121]),
        ([pool.deposit(user, 33_333), pool.deposit(user, 16_666)], OK, [99_998, 49_999, 212_121]),
        ([pool.claim(user, 141_414), pool.claim(user, 70_707)], OK, [99_998, 49_999, 424_242]),
        ([pool.extract(33_333), pool.extract(16_666)], OK, [99_998, 99_998, 424_242]),
    ]:
        assert {chain.send(call).result for call in calls} == {result}
        assert [pool["deposited"], pool["extracted"], pool["claimed"]] == totals
    assert (pool.collateral.balance(pool.authority), pool.reward.balance(user)) == (99_998, 424_242)


def test_a_treasurers_claims_with_swapped_accounts(connect):
    chain = connect()
    first, second = runs = new_run(chain), new_run(chain)
    u1, u2 = users = chain.signer().pubkey(), chain.signer().pubkey()
    honest = [run.claim(run.add_participant(user), 0) for run in runs for user in users]
    for run in runs:
        run.token.give(first.treasury, 10**12)

    def balances():
        return [
            run.token.balance(owner) for run in runs for owner in (*users, first.treasury, second.treasury)
        ]

    before, claim = balances(), first.claim(u1, 0)
    in_second = with_account(second.claim(u1, 0), 1, first.token.account(u1))
    in_second = with_account(
        with_account(in_second, 3, first.token.account(second.treasury)), 4, first.address
    )
    for call, result in [
        *((call, OK) for call in honest),
        (first.claim(u1, 1), OVER_EARNED),
        (with_account(first.claim(u2, 0), 1, first.token.account(u1)), 2003),
        (with_account(claim, 1, first.token.account(u2)), 2003),
        (with_account(claim, 1, second.token.account(u1)), 2003),
        (with_account(claim, 3, second.token.account(first.treasury)), 2009),
        (in_second, 3012),
        (with_account(claim, 4, second.address), 2003),
    ]:
        assert (chain.send(call).result, balances()) == (result, before)


def test_a_treasurers_creation_and_update(connect):
    chain = connect()
    token, c1, c2 = Token(chain), blank_coordinator(chain), blank_coordinator(chain)
    index, other_index, x, y = new_index(), new_index(), new_run_id(), new_run_id()
    run = PaidRun(chain, index, x, token, c1)
    start = run.run_update(config=config(**SETTINGS), model=MODEL, earning=66, paused=False)
    for call, result in [
        (with_account(run.run_create(), 5, chain.signer()), 2004),
        (with_account(run.run_create(), 3, chain.signer()), 3012),
        (run.run_create(), OK),
        (with_account(start, 0, chain.signer()), 2003),
        (start, OK),
        (PaidRun(chain, other_index, y, token, c1).run_create(), 3000),
        (PaidRun(chain, index, y, token, c2).run_create(), ADDRESS_IN_USE),
        (PaidRun(chain, other_index, x, token, c2).run_create(), ADDRESS_IN_USE),
        (PaidRun(chain, other_index, y, token, c2).run_create(), OK),
    ]:
        assert chain.send(call).result == result
    assert (run.state, run["config"], run["max_seq_len"]) == ("Waiting", config(**SETTINGS), 4096)


def witness_a_round(run):
    """Each witness ticks too, so under a running clock the round can end before the last has spoken."""
    step = run["step"]
    for index in range(len(run.clients)):
        run.chain.do(run.witness(index))
        if run["step"] != step:
            return
    run.advance()


def test_a_treasurers_full_epoch(connect):
    chain = connect(speed=50)
    rate, share = 888_888_888_888_888, 80_808_080_808_080
    run = new_run(chain)
    run.clients = [chain.signer() for _ in range(11)]
    first, second, *_ = users = [run.add_participant(client.pubkey()) for client in run.clients]
    run.token.give(run.treasury, 1)
    chain.do(run.claim(first, 0))
    assert chain.send(with_account(run.claim(first, 0), 1, run.token.account(second))).result == 2003

    # A running clock would begin the epoch before all have joined, unless it waits for them.
    needed = len(users) if chain.clock_runs else 1
    changes = {"cooldown_time": 42, "witness_nodes": 0, "batch_size_end": 11, "extra_time": 3}
    settings = config(**SETTINGS | changes | {"init_min_clients": needed})
    chain.do(run.run_update(config=settings, model=MODEL, earning=rate, paused=False))
    grant = Authorization(run.payer, run.join_authority, chain.signer().pubkey())
    chain.do(grant.create(), grant.grantor_update(active=True), grant.grantee_update(users))
    run.authorization = grant.address
    for client in run.clients:
        chain.do(run.join_run(client))
    if run.state == "Waiting":
        run.advance()
    assert (run.state, run["clients"]) == ("Warmup", 11)
    run.advance()
    for _ in range(4):
        if run.state == "Train":
            witness_a_round(run)
    assert run.state == "Cooldown"
    assert run["step"] == 5 or chain.clock_runs

    assert chain.send(with_account(run.claim(first, 1), 2, run.instance)).result == 3007
    assert chain.send(run.claim(first, 1)).result == OVER_EARNED
    chain.wait(42)
    chain.do(run.tick())
    assert chain.send(run.claim(first, share)).result == INSUFFICIENT_FUNDS
    run.token.give(run.treasury, 999_999_999_999_999)
    assert run.token.balance(run.treasury) == 10**15
    for user in users:
        chain.do(run.claim(user, share))
        assert (run.token.balance(user), run.claimed(user)) == (share, (share, share))
    for user in (
        first,
        run.add_participant(grant.grantee),
    ):  # a grantee has no claim on its delegates' points
        assert chain.send(run.claim(user, 1)).result == OVER_EARNED
    assert (run.token.balance(run.treasury), run.claimed()) == (111_111_111_111_120, (11 * share, 11 * share))
