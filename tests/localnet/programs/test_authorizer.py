"""The authorizer, and what the coordinator makes of its accounts."""

import pytest
from solders.instruction import Instruction
from solders.pubkey import Pubkey

from tests import conformance
from tests.localnet.programs.authorizations import Authorization
from tests.localnet.programs.harness import (
    ABORT,
    AUTHORIZER,
    COORDINATOR,
    OK,
    SOL,
    SYSTEM,
    Chain,
    meta,
    with_account,
    with_accounts,
    with_data,
)
from tests.localnet.programs.runs import config

TOO_SOON = 6001
THIRTY_DAYS = 2_592_000
DELEGATES = [Pubkey(bytes([number + 1]) * 32) for number in range(50)]


def between_strangers(chain, scope=bytes(range(1, 8))):
    return Authorization(*(chain.wallet().pubkey() for _ in range(3)), scope)


@pytest.fixture
def grant(chain):
    authorization = between_strangers(chain)
    chain.do(authorization.create())
    return authorization


def test_who_may_join(chain, run):
    chain.do(run.init_coordinator(), run.update(config=config()))
    grantee, first, second = people = [chain.wallet() for _ in range(3)]

    def allowed(authorization):
        run.authorization = authorization.address
        return [{OK: True, 2003: False}[chain.send(run.join_run(person)).result] for person in people]

    grant = Authorization(grantee.pubkey(), run.owner.pubkey(), grantee.pubkey())
    chain.do(grant.create(), grant.grantee_update([DELEGATES[0], first.pubkey()]))
    assert allowed(grant) == [False, False, False]
    chain.do(grant.grantor_update(active=True))
    assert allowed(grant) == [True, True, False]
    chain.do(grant.grantee_update([second.pubkey()], clear=True))
    assert allowed(grant) == [True, False, True]
    chain.do(grant.grantor_update(active=False))
    assert allowed(grant) == [False, False, False]

    other_scope = Authorization(grantee.pubkey(), run.owner.pubkey(), grantee.pubkey(), b"CoordinatorJoin")
    chain.do(other_scope.create(), other_scope.grantor_update(active=True))
    assert allowed(other_scope) == [False, False, False]


def test_delegates_hold_off_closing_for_thirty_days_from_the_last_update(chain, grant):
    chain.do(grant.grantee_update(DELEGATES[:1]), grant.grantor_update(active=False))
    chain.wait(THIRTY_DAYS - 1)
    assert chain.send(grant.close(grant.grantor)).result == TOO_SOON
    chain.wait(1)
    assert chain.send(grant.close(grant.grantor)).result == OK


def test_one_never_updated_closes_at_once(chain, grant):
    assert chain.send(grant.grantee_update(DELEGATES[:1]), grant.close(grant.grantor)).result == OK


def test_the_thirty_days_saturate(chain, grant):
    chain.put(grant.address, grant.encoded(False, DELEGATES[:1], 2**63 - 2), AUTHORIZER)
    assert chain.send(grant.close(grant.grantor)).result == TOO_SOON


def test_spare_lamports_pay_for_growth_and_go_to_the_payer_on_shrinking(chain):
    grant = between_strangers(chain)
    chain.put(grant.address, b"", SYSTEM, SOL)
    chain.do(grant.create(), grant.grantee_update(DELEGATES[:1] * 2))
    assert chain.data(grant.address) == grant.encoded(False, DELEGATES[:1] * 2, 0)
    chain.do(grant.grantee_update(DELEGATES[:2], clear=True))
    assert chain.balance(grant.payer) == 10 * SOL
    chain.do(grant.grantee_update(clear=True))
    assert chain.balance(grant.payer) == 11 * SOL - chain.rent(97)


def test_an_account_grows_by_at_most_10240_bytes_at_once(chain, grant):
    # Too long for a real transaction, though not for a call from another program. LiteSVM takes it.
    assert chain.send(grant.grantee_update(DELEGATES[:1] * 321)).result == 3016
    assert chain.send(grant.grantee_update(DELEGATES[:1] * 320)).result == OK


def test_one_wallet_may_play_every_part(chain):
    wallet = chain.wallet().pubkey()
    grant = Authorization(wallet, wallet, wallet)
    chain.do(grant.create(), grant.grantee_update(DELEGATES[:3]), grant.grantee_update(clear=True))
    assert chain.send(grant.create()).result == 0  # the System program's "address in use"
    chain.do(grant.close(spill=wallet))
    assert chain.balance(wallet) == 10 * SOL


@pytest.mark.parametrize(("length", "result"), [(0, OK), (32, OK), (33, ABORT)])
def test_a_scope_is_at_most_32_bytes(chain, length, result):
    assert chain.send(between_strangers(chain, b"s" * length).create()).result == result


def test_each_error_has_its_number(chain, grant):
    create, activate = between_strangers(chain).create(), grant.grantor_update(active=True)
    delegate, close = grant.grantee_update(DELEGATES[:1]), grant.close(chain.wallet().pubkey())
    stranger, data = chain.wallet(), chain.data(grant.address)
    cases = [
        (with_data(create, bytes(8)), 101),
        (with_data(activate, activate.data[:8] + b"\2"), 102),
        (with_account(create, 0, flags="w"), 3010),
        (with_account(create, 1, flags=""), 3010),
        (with_account(create, 0, flags="s"), 2000),
        (with_account(create, 1, stranger), 2006),
        (with_account(activate, 0, flags=""), 3010),
        (with_account(activate, 0, grant.grantee), 2003),
        (with_account(delegate, 0, flags="w"), 3010),
        (with_account(delegate, 1, flags=""), 3010),
        (with_account(delegate, 0, flags="s"), 2000),
        (with_account(delegate, 1, grant.grantor), 2003),
        (with_account(close, 0, flags=""), 3010),
        (with_account(close, 0, grant.grantee), 2003),
        (with_account(close, 1, grant.address), 3011),
        (with_account(close, 1, flags=""), 2000),
    ]
    for call in (create, activate, delegate):
        cases.append((with_data(call, call.data[:-1]), 102))
    for call in (create, activate, delegate, close):
        cases.append((with_accounts(call, call.accounts[:-1]), 3005))
    for call in (create, delegate, close):
        cases.append((with_account(call, 3, COORDINATOR), 3008))
    for call, index in ((activate, 1), (delegate, 2), (close, 2)):
        cases += [
            (with_account(call, index, chain.signer()), 3012),
            (with_account(call, index, chain.plant(data, COORDINATOR)), 3007),
            (with_account(call, index, chain.plant(data[:7], AUTHORIZER)), 3001),
            (with_account(call, index, chain.plant(bytes(8) + data[8:], AUTHORIZER)), 3002),
            (with_account(call, index, chain.plant(grant.encoded(2, [], 0), AUTHORIZER)), 3003),
            (with_account(call, index, flags=""), 2000),
        ]
    assert [chain.send(bad_call).result for bad_call, _ in cases] == [number for _, number in cases]


def test_the_worked_examples_build_the_worked_account():
    chain = Chain(verify_signatures=False)  # nobody has the secrets of the examples' keys
    abi = conformance.load("programs/abi.json")["programs"]["authorizer"]
    instructions = {each["name"].removeprefix("authorization_"): each for each in abi["instructions"]}
    account = abi["accounts"][0]["example"]
    address = Pubkey.from_string(account["address"])

    def send(name, example):
        described = instructions[name]
        worked = described["examples"][example]
        accounts = [
            meta(Pubkey.from_string(key), "s" * role["signer"] + "w" * role["writable"])
            for key, role in zip(worked["account_keys"], described["accounts"], strict=True)
        ]
        chain.put(accounts[0].pubkey, b"", SYSTEM, SOL)
        return chain.send(Instruction(AUTHORIZER, bytes.fromhex(worked["data_hex"]), accounts)).result

    chain.set_clock(account["values"]["grantor_update_unix_timestamp"], slot=2)
    assert [send("create", 0), send("grantee_update", 0), send("grantor_update", 0)] == [OK] * 3
    assert chain.data(address).hex() == account["data_hex"]

    errors = [error["code"] for error in abi["errors"]]
    assert [send("close", 0), send("grantor_update", 1), send("close", 0)] == [errors[0], OK, errors[1]]
    assert [send("grantee_update", 1), send("close", 0)] == [OK, OK]
    assert chain.data(address) is None
