"""The treasurer: every check of every instruction, its calls to the coordinator, and its quirks."""

import struct

import pytest

from tests.localnet.programs import bad_calls
from tests.localnet.programs.harness import (
    ABORT,
    COMPUTE_LIMIT,
    COORDINATOR,
    OK,
    SYSTEM,
    u64,
    with_account,
    with_data,
)
from tests.localnet.programs.paid_runs import OVER_EARNED, RATES, RUN_ID_TOO_LONG, PaidRun
from tests.localnet.programs.runs import config, model
from tests.localnet.programs.tokens import INSUFFICIENT_FUNDS, Token

RUN_USED, PARTICIPANT_USED = 193, 25
NOT_HALTED, WRONG_SIZE, BAD_CONFIG = 6001, 6002, 6004  # the coordinator's


@pytest.fixture
def run(chain):
    return PaidRun(chain).open()


@pytest.fixture
def user(chain, run):
    """Has earned 100 points, and the vault holds 150."""
    user = run.add_participant(chain.signer().pubkey())
    run.set_roster([(user, 100)])
    run.token.give(run.treasury, 150)
    return user


def instructions_run(outcome):
    return [line.split()[-1] for line in outcome.logs if line.startswith("Program log: Instruction: ")]


def test_run_create_checks(chain):
    run = PaidRun(chain, run_id=b"x" * 32)
    call = run.run_create(b"v1")
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_token_state(chain, call, 3),
        *bad_calls.swapped(call, 1, (PaidRun(chain, 43).treasury, 2006)),
        *bad_calls.swapped(call, 2, (chain.signer(), "InvalidSeeds")),
        *bad_calls.swapped(call, 4, (chain.signer(), 2006), (run.treasury, 2006)),
        *bad_calls.swapped(call, 5, (run.treasury, 2004), (chain.plant(bytes(9), COORDINATOR), WRONG_SIZE)),
        (PaidRun(chain, run_id=b"x" * 33).run_create(), RUN_ID_TOO_LONG),
        (PaidRun(chain, run_id=b"\xff").run_create(), 102),
        (run.run_create(b"\xff"), 102),
    ]
    bad_calls.assert_each_fails(chain, call, cases)
    assert chain.data(run.instance)[9:105] == bytes(run.treasury) + bytes(run.join_authority) + bytes(
        run.address
    )
    assert (run["client_version"].rstrip(b"\0"), run.token.balance(run.treasury)) == (b"v1", 0)


def test_run_update_checks(chain, run):
    call, other = run.run_update(version=b"v2"), PaidRun(chain, 43, b"other").open()
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_state(chain, call, 1, RUN_USED),
        *bad_calls.of_state(chain, call, 2, used=113),
        *bad_calls.of_state(chain, call, 3),
        *bad_calls.swapped(call, 0, (run.join_authority, 2003)),
        *bad_calls.swapped(call, 1, (other.treasury, 2003)),
        *bad_calls.swapped(run.run_update(), 2, (other.instance, 2003), (run.address, 3002)),
        *bad_calls.swapped(run.run_update(), 3, (other.address, 2003), (run.instance, 3002)),
        (run.run_update(config=config(total_steps=0)), BAD_CONFIG),
        (run.run_update(version=b"v" * 97), ABORT),
    ]
    # The arguments are decoded before the signer is looked at, and so not only by the coordinator.
    for fields in ({"model": model(base_lr=float("nan"))}, {"paused": 2}, {"version": b"\xff"}):
        cases.append((with_account(run.run_update(**fields), 0, flags=""), 102))
    cases.append((with_data(call, call.data[:12] + b"\2" + call.data[13:]), 102))
    bad_calls.assert_each_fails(chain, call, cases)
    assert run["client_version"].rstrip(b"\0") == b"v2"


def test_the_coordinator_must_be_deployed(chain, run):
    chain.put(COORDINATOR, b"", SYSTEM)
    assert chain.send(run.run_update()).result == 3009


def test_participant_create_checks(chain, run):
    user = chain.signer().pubkey()
    call = run.participant_create(user)
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_state(chain, call, 2, RUN_USED),
        *bad_calls.swapped(call, 1, (run.owner, 2006)),
    ]
    bad_calls.assert_each_fails(chain, call, cases)
    assert (run.claimed(user), chain.send(call).result) == ((0, 0), 0)


def test_participant_claim_checks(chain, run, user):
    call, other = run.claim(user, 100), PaidRun(chain, 43, b"other", run.token).open()
    other.add_participant(user)
    other.set_roster([(user, 100)])
    neighbour = run.participant(run.add_participant(chain.signer().pubkey()))
    cases = [
        *bad_calls.of_shape(chain, call),
        *bad_calls.of_transfer(chain, call, run.token, Token(chain)),
        *bad_calls.of_state(chain, call, 2, RUN_USED),
        *bad_calls.of_state(chain, call, 4),
        *bad_calls.of_state(chain, call, 5, PARTICIPANT_USED),
        *bad_calls.swapped(call, 3, (other.vault, 2015)),
        *bad_calls.swapped(call, 4, (other.address, 2003)),
        *bad_calls.swapped(call, 5, (neighbour, 2006), (other.participant(user), 2006), (run.treasury, 3002)),
        (run.claim(user, 101), OVER_EARNED),
    ]
    bad_calls.assert_each_fails(chain, call, cases)
    run.overwrite(version=2)
    assert chain.send(run.claim(user, 0)).result == 2003


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({}, []),
        ({"metadata": bytes(360)}, ["Update"]),
        ({"config": config()}, ["Update"]),
        ({"model": model()}, ["Update"]),
        ({"progress": struct.pack("<HIQ", 2, 7, 6)}, ["Update"]),
        ({"earning": 0}, ["SetFutureEpochRates"]),
        ({"slashing": 0}, ["SetFutureEpochRates"]),
    ],
)
def test_an_update_calls_only_what_it_needs(chain, run, fields, calls):
    assert instructions_run(chain.do(run.run_update(**fields))) == ["RunUpdate", *calls]


def test_an_updates_calls_come_in_a_fixed_order(chain, run):
    start = {"config": config(), "model": model(), "earning": 66, "slashing": 10, "paused": False}
    refused = chain.send(run.run_update(**start, version=b"v2"))
    assert instructions_run(refused)[1:] == [
        "Update",
        "SetFutureEpochRates",
        "SetPaused",
        "UpdateClientVersion",
    ]
    assert refused.result == NOT_HALTED

    chain.do(run.run_update(**start))
    assert (run.state, chain.data(run.address)[RATES : RATES + 16]) == ("Waiting", u64(66) + u64(10))
    assert chain.send(run.run_update(config=config(), paused=True)).result == NOT_HALTED
    chain.do(run.run_update(paused=True, version=b"v2"))
    assert run.state == "Paused"


def test_the_owner_cannot_bypass_the_treasurer_close_the_run_or_empty_the_vault(chain, run, user):
    owner = run.add_participant(run.owner.pubkey())
    assert chain.send(run.set_future_epoch_rates(1)).result == 2003
    assert chain.send(run.free_coordinator(spill=run.payer)).result == 2003
    assert chain.send(run.claim(owner, 1)).result == OVER_EARNED


def test_slashing_does_not_reduce_a_claim(chain, run, user):
    run.set_roster([(user, 100)], slashed=100)
    assert chain.send(run.claim(user, 100)).result == OK


def test_a_short_vault_pays_the_first_to_claim_and_owes_the_rest(chain, run, user):
    late = run.add_participant(chain.signer().pubkey())
    run.set_roster([(user, 100), (late, 100)])
    chain.do(run.claim(user, 100))
    assert chain.send(run.claim(late, 100)).result == INSUFFICIENT_FUNDS
    chain.do(run.claim(late, 50))
    run.token.give(run.treasury, 50)
    chain.do(run.claim(late, 50))
    assert (run.token.balance(late), run.claimed()) == (100, (200, 200))


def test_only_the_first_live_entry_of_the_roster_counts(chain, run, user):
    run.set_roster([(user, 5), (user, 100)])
    assert [chain.send(run.claim(user, points)).result for points in (6, 5)] == [OVER_EARNED, OK]
    run.set_roster([])  # the entries are still there, past the list's end
    assert chain.send(run.claim(user, 0)).result == ABORT  # it has claimed more than it earned


def test_the_last_of_a_full_roster_claims_well_within_the_budget(chain, run, user):
    run.set_roster([*[(run.payer, 0)] * 255, (user, 100)])
    assert chain.do(run.claim(user, 100)).compute_units < COMPUTE_LIMIT / 4
