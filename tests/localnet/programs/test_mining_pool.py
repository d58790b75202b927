"""The mining pool: every check of every instruction, its arithmetic, and the quirks kept from upstream."""

import random

import pytest
from solders.instruction import Instruction
from solders.pubkey import Pubkey

from localnet import program_path
from tests import conformance
from tests.localnet.programs import bad_calls, pools
from tests.localnet.programs.harness import ABORT, OK, SOL, SYSTEM, u64, with_account, with_data
from tests.localnet.programs.pools import FROZEN, OVER_CAP, OVER_SHARE, Pool, metadata
from tests.localnet.programs.tokens import ACCOUNT_FROZEN, INSUFFICIENT_FUNDS, Token, units

MAX = 2**64 - 1
POOL_USED, LENDER_USED = 549, 25


@pytest.fixture
def pool(chain):
    return Pool(chain).open(cap=1000)


@pytest.fixture
def user(chain, pool):
    """Has deposited 100 of its 500."""
    user = pool.new_lender(holding=500)
    chain.do(pool.deposit(user, 100))
    return user


def pay_rewards(pool, amount):
    pool.chain.do(pool.claimable())
    pool.pay_in(amount)


def lender_faults(chain, pool, user, call, index):
    other_pool = Pool(chain, 7, pool.collateral, pool.reward).open()
    chain.do(other_pool.lender_create(user))
    wrong = [(pool.lender(pool.new_lender()), 2006), (other_pool.lender(user), 2006), (pool.address, 3002)]
    return bad_calls.of_state(chain, call, index, LENDER_USED) + bad_calls.swapped(call, index, *wrong)


def test_pool_create_checks(chain):
    pool = Pool(chain)
    call = pool.create(metadata(400))
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_token_state(chain, call, 4),
        *bad_calls.swapped(call, 2, (Pool(chain, 43).address, 2006)),
        *bad_calls.swapped(call, 3, (pool.reward_vault, "InvalidSeeds")),
        (pool.create(metadata(401)), pools.METADATA_TOO_LONG),
    ]
    bad_calls.assert_each_fails(chain, call, cases)
    assert (len(chain.data(pool.address)), pool["cap"], units(chain, pool.vault)) == (552, 0, 0)
    assert chain.send(Pool(chain).create()).result == 0  # the System program's "address in use"


def test_pool_update_checks(chain, pool):
    call = pool.update(MAX, True, metadata(2, b"hi!"))
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_state(chain, call, 1, POOL_USED),
        *bad_calls.swapped(call, 0, (pool.payer, 2003)),
        (pool.update(freeze=2), 102),
        (with_data(call, call.data[:8] + b"\2" + call.data[9:]), 102),
        (pool.update(described=metadata(401)), pools.METADATA_TOO_LONG),
    ]
    for flag in (105, 146):
        damaged = chain.plant(chain.data(pool.address), call.program_id)
        chain.patch(damaged, flag, b"\2")
        cases.append((with_account(call, 1, damaged), 3003))
    bad_calls.assert_each_fails(chain, call, cases)

    updated = chain.data(pool.address)
    assert (pool["cap"], updated[146:]) == (MAX, b"\1" + metadata(2, b"hi!") + bytes(3))
    chain.do(pool.update())
    assert chain.data(pool.address) == updated
    logged = ["Instruction: PoolUpdate", f"max_deposit_collateral_amount: {MAX}", "freeze: true"]
    assert chain.do(call).logs[1:4] == [f"Program log: {line}" for line in logged]


def test_pool_extract_checks(chain, pool, user):
    call = pool.extract(100)
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_transfer(chain, call, pool.collateral, pool.reward),
        *bad_calls.of_state(chain, call, 2, POOL_USED),
        (with_account(with_account(call, 0, user), 1, pool.collateral.account(user)), 2003),
        (pool.extract(101), INSUFFICIENT_FUNDS),
    ]
    bad_calls.assert_each_fails(chain, call, cases)
    assert chain.send(pool.extract(MAX)).result == ABORT


def test_pool_claimable_checks(chain, pool, user):
    call = pool.claimable()
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_state(chain, call, 1, POOL_USED),
        *bad_calls.of_token_state(chain, call, 2),
        *bad_calls.swapped(call, 0, (user, 2003)),
    ]
    bad_calls.assert_each_fails(chain, call, cases)
    assert chain.send(with_account(call, 2, pool.collateral.mint)).result == pools.ALREADY_CLAIMABLE
    assert chain.send(pool.update(freeze=True), call).result == FROZEN


def test_lender_create_checks(chain, pool):
    chain.do(pool.update(freeze=True))
    user = chain.signer().pubkey()
    call = pool.lender_create(user)
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_state(chain, call, 2, POOL_USED),
        *bad_calls.swapped(call, 1, (pool.authority, 2006)),
        *bad_calls.swapped(call, 3, (pool.address, 2006)),
    ]
    bad_calls.assert_each_fails(chain, call, cases)
    assert (pool.deposited_and_claimed(user), chain.balance(pool.lender(user))) == ((0, 0), 1_113_600)
    assert chain.send(call).result == 0


def test_lender_deposit_checks(chain, pool, user):
    call = pool.deposit(user, 400)
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_transfer(chain, call, pool.collateral, pool.reward),
        *bad_calls.of_state(chain, call, 2, POOL_USED),
        *lender_faults(chain, pool, user, call, 4),
        (pool.deposit(user, 900), INSUFFICIENT_FUNDS),
        (pool.deposit(user, 901), OVER_CAP),
        (pool.deposit(user, MAX - 100), OVER_CAP),
        (pool.deposit(user, MAX - 99), ABORT),
    ]
    bad_calls.assert_each_fails(chain, call, cases)


def test_lender_claim_checks(chain, pool, user):
    pay_rewards(pool, 70)
    call = pool.claim(user, 70)
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_transfer(chain, call, pool.reward, pool.collateral),
        *bad_calls.of_state(chain, call, 2, POOL_USED),
        *bad_calls.of_token_state(chain, call, 4),
        *lender_faults(chain, pool, user, call, 5),
        (with_account(with_account(call, 3, pool.vault), 4, pool.collateral.mint), 2003),
        (pool.claim(user, 71), OVER_SHARE),
    ]
    bad_calls.assert_each_fails(chain, call, cases)
    assert chain.send(pool.claim(user, MAX)).result == ABORT


def test_the_first_failure_decides(chain, pool, user):
    call = pool.deposit(user, 5000)
    chain.do(pool.update(freeze=True))
    assert chain.send(call).result == FROZEN
    for index, key, flags, error in [
        (4, None, "", 2000),
        (4, pool.lender(pool.new_lender()), None, 2006),
        (3, None, "", 2000),
        (3, pool.collateral.second_account(pool.address), None, 2009),
        (2, None, "", 2000),
        (1, pool.reward.account(user), None, 2003),
        (1, None, "", 2000),
        (5, SYSTEM, None, 3008),
        (3, Pubkey.new_unique(), None, 3012),
        (0, None, "", 3010),
    ]:
        call = with_account(call, index, key, flags)
        assert chain.send(call).result == error


@pytest.mark.parametrize("name", ["mining_pool", "treasurer"])
def test_the_program_refuses_another_address(chain, name):
    elsewhere = Pubkey.new_unique()
    chain.svm.add_program_from_file(elsewhere, program_path(name))
    assert chain.send(Instruction(elsewhere, b"", [])).result == 4100


def test_lamports_do_not_block_creation_but_an_early_vault_does(chain):
    pool, blocked = Pool(chain), Pool(chain, 43)
    for address in (pool.address, pool.vault):
        chain.put(address, b"", SYSTEM, SOL)
    chain.do(pool.create())
    blocked.collateral.give(blocked.address)
    assert chain.send(blocked.create()).result == "IllegalOwner"


def test_one_wallet_may_play_every_part(chain):
    pool = Pool(chain)
    wallet = pool.authority = pool.payer
    pool.open(cap=10).collateral.give(wallet, 10)
    chain.do(pool.lender_create(wallet), pool.deposit(wallet, 10), pool.extract(10))
    assert (pool.collateral.balance(wallet), pool.deposited_and_claimed(wallet)) == (10, (10, 0))


def test_the_cap_counts_every_deposit_ever_made(chain, pool, user):
    chain.do(pool.update(cap=100), pool.extract(100), pool.deposit(user, 0))
    assert chain.send(pool.deposit(user, 1)).result == OVER_CAP
    assert chain.send(pool.update(cap=99), pool.deposit(user, 0)).result == OVER_CAP


def test_a_late_deposit_shares_in_earlier_rewards(chain, pool, user):
    pay_rewards(pool, 1000)
    late = pool.new_lender(holding=100)
    chain.do(pool.claim(user, 1000), pool.deposit(late, 100))
    results = [chain.send(pool.claim(*claim)).result for claim in [(late, 500), (late, 501), (user, 0)]]
    assert results == [INSUFFICIENT_FUNDS, OVER_SHARE, OVER_SHARE]


def test_claiming_in_pieces_loses_nothing_to_rounding(chain, pool, user):
    other = pool.new_lender(holding=200)
    chain.do(pool.deposit(other, 200))
    pay_rewards(pool, 0)
    for owed in (0, 1, 1):
        pool.pay_in(2)
        assert chain.send(pool.claim(user, owed + 1)).result == OVER_SHARE
        chain.do(pool.claim(user, owed))
    assert chain.send(pool.claim(other, 4)).result == OK
    assert pool.reward.balance(pool.address) == 0


def test_with_one_mint_deposits_count_as_rewards_and_rewards_can_be_extracted(chain):
    token = Token(chain)
    pool = Pool(chain, collateral=token, reward=token).open(cap=100)
    user = pool.new_lender(holding=100)
    chain.do(pool.deposit(user, 100), pool.claimable(), pool.claim(user, 100))
    pool.pay_in(30)
    chain.do(pool.extract(30))
    assert (token.balance(user), token.balance(pool.authority)) == (100, 30)


def test_tokens_sent_straight_to_the_vault_earn_no_share(chain, pool, user):
    chain.do(pool.collateral.transfer(user, pool.vault, 400), pool.extract(500))
    assert (pool["deposited"], pool.deposited_and_claimed(user)) == (100, (100, 0))


def test_the_users_token_account_may_be_anywhere_but_not_delegated_or_frozen(chain, pool, user):
    token, second = pool.collateral, pool.collateral.second_account(user)
    chain.do(token.transfer(user, second, 5), with_account(pool.deposit(user, 5), 1, second))
    for change, result in [(token.approve, 2003), (token.revoke, OK), (token.freeze, ACCOUNT_FROZEN)]:
        chain.do(change(user))
        assert chain.send(pool.deposit(user, 1)).result == result


def test_account_checks_fail_before_claiming_is_found_to_be_off(chain, pool, user):
    assert chain.send(pool.claim(user, 0)).result == 3012
    pool.pay_in(1)
    assert chain.send(pool.claim(user, 0)).result == 2003
    chain.patch(pool.address, 106, bytes(pool.reward.mint))
    assert chain.send(pool.claim(user, 0)).result == pools.NOT_CLAIMABLE


def test_nobody_has_a_share_of_a_pool_without_deposits(chain, pool):
    pay_rewards(pool, 10)
    assert chain.send(pool.claim(pool.new_lender(), 0)).result == pools.NO_DEPOSITS


def assert_entitlement(
    pool, user, total_claimed, vault_balance, lender_deposited, total_deposited, entitlement
):
    """With all of it claimed already, a claim of 0 passes and a claim of 1 does not."""
    chain = pool.chain
    chain.patch(pool.address, pools.OFFSETS["claimed"], u64(total_claimed))
    chain.patch(pool.address, pools.OFFSETS["deposited"], u64(total_deposited))
    chain.patch(pool.reward_vault, 64, u64(vault_balance))
    chain.patch(pool.lender(user), 9, u64(lender_deposited) + u64(entitlement))
    results = [chain.send(pool.claim(user, amount)).result for amount in (0, 1)]
    assert results == [OK, OVER_SHARE if entitlement < MAX else ABORT]


def test_worked_entitlements(pool, user):
    pay_rewards(pool, 0)
    for example in conformance.load("programs/abi.json")["pool_entitlement_examples"]:
        assert_entitlement(pool, user, **example)


def test_entitlements_are_exact_at_every_magnitude(chain, pool, user):
    pay_rewards(pool, 0)
    rng = random.Random(5)

    def number():
        return rng.choice(
            [MAX, MAX - 1, 2**63, 2**32, 2**32 - 1, *(rng.getrandbits(n) + 1 for n in (9, 40, 63))]
        )

    for _ in range(150):
        repaid, (part, whole) = number(), sorted([number(), number()])
        claimed = rng.randrange(repaid)
        assert_entitlement(pool, user, claimed, repaid - claimed, part, whole, repaid * part // whole)

    chain.patch(pool.address, pools.OFFSETS["claimed"], u64(MAX))
    assert chain.send(pool.claim(user, 0)).result == ABORT  # all that was ever paid in no longer fits
