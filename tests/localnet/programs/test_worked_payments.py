"""Upstream's worked instructions for the pool and the treasurer, run to give its worked accounts."""

import struct

import pytest
from solders.instruction import Instruction
from solders.pubkey import Pubkey

from tests import conformance
from tests.localnet.programs.harness import COORDINATOR, SOL, SYSTEM, Chain, meta, u64, with_data
from tests.localnet.programs.paid_runs import ROSTER, ROSTER_LENGTH, PaidRun
from tests.localnet.programs.pools import Pool
from tests.localnet.programs.runs import ACCOUNT_SIZE
from tests.localnet.programs.tokens import TOKEN, Token

ABI = conformance.load("programs/abi.json")
KEYS = {name: Pubkey.from_string(key) for name, key in ABI["example_keys"].items()}


@pytest.fixture
def chain():
    chain = Chain(verify_signatures=False)  # nobody has the secrets of the examples' keys
    chain.put(KEYS["payer"], b"", SYSTEM, SOL)
    return chain


def token_at(chain, name):
    token = Token(chain)
    chain.put(KEYS[name], chain.data(token.mint), TOKEN)
    token.mint = KEYS[name]
    return token


def worked(program, name, example=0, amount=None):
    described = next(each for each in ABI["programs"][program]["instructions"] if each["name"] == name)
    values = described["examples"][example]
    accounts = [
        meta(Pubkey.from_string(key), "s" * role["signer"] + "w" * role["writable"])
        for key, role in zip(values["account_keys"], described["accounts"], strict=True)
    ]
    address = Pubkey.from_string(ABI["programs"][program]["program_id"])
    call = Instruction(address, bytes.fromhex(values["data_hex"]), accounts)
    return call if amount is None else with_data(call, call.data[:8] + u64(amount))


def assert_accounts_match(chain, program):
    for account in ABI["programs"][program]["accounts"]:
        example = account["example"]
        assert chain.data(Pubkey.from_string(example["address"])).hex() == example["data_hex"]


def test_accounts_are_created_at_the_worked_addresses(chain):
    chain.do(*(Pool(chain, index).create() for index in (0, 42, 2**64 - 1)))
    chain.do(PaidRun(chain, 42).run_create())
    examples = {example["label"]: example for example in ABI["pda_examples"]}
    for label in ("pool(0)", "pool(42)", "pool(2^64-1)", "treasurer run(42)"):
        assert chain.data(Pubkey.from_string(examples[label]["address"]))[8] == examples[label]["bump"]


def test_the_pool(chain):
    collateral, reward = token_at(chain, "collateral_mint"), token_at(chain, "redeemable_mint")
    collateral.give(KEYS["user"], 900)
    collateral.give(KEYS["authority"])
    reward.give(KEYS["user"])
    create, update = worked("mining_pool", "pool_create"), worked("mining_pool", "pool_update")
    pool = create.accounts[2].pubkey
    chain.do(create, worked("mining_pool", "pool_update", 1), worked("mining_pool", "pool_update", 2), update)
    chain.do(with_data(update, update.data[:8] + struct.pack("<BQBB", 1, 2000, 0, 0)))
    for name, amount in [
        ("lender_create", None),
        ("lender_deposit", None),
        ("lender_deposit", 675),
        ("pool_extract", None),
        ("pool_claimable", None),
    ]:
        chain.do(worked("mining_pool", name, amount=amount))
    chain.patch(pool, 89, u64(1500))  # a second lender's 600
    reward.give(pool, 21_000)
    chain.do(worked("mining_pool", "lender_claim"))
    assert_accounts_match(chain, "mining_pool")


def test_the_treasurer(chain):
    token, create = token_at(chain, "collateral_mint"), worked("treasurer", "run_create")
    chain.put(KEYS["coordinator_account"], bytes(ACCOUNT_SIZE), COORDINATOR)
    chain.do(create, worked("treasurer", "participant_create"))
    for example in (0, 2, 3):
        chain.do(worked("treasurer", "run_update", example))
    assert chain.send(worked("treasurer", "run_update", 1)).result == 6005  # no example has a model

    token.give(KEYS["user"])
    token.give(create.accounts[1].pubkey, 66)
    chain.patch(KEYS["coordinator_account"], ROSTER, bytes(KEYS["user"]) + bytes(40) + u64(66))
    chain.patch(KEYS["coordinator_account"], ROSTER_LENGTH, u64(1))
    assert chain.send(worked("treasurer", "participant_claim")).result == 6000
    chain.do(worked("treasurer", "participant_claim", amount=66))
    assert_accounts_match(chain, "treasurer")
