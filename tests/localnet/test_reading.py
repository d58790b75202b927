import base64

import pytest
import zstandard
from solders import sysvar
from solders.clock import Clock
from solders.keypair import Keypair
from solders.pubkey import Pubkey
from solders.rpc import errors, responses
from solders.system_program import assign
from spl.token import instructions as token
from spl.token.constants import TOKEN_PROGRAM_ID

from localnet import limits
from tests.localnet.support import SOL, Chain, encode, pay

BASE64 = {"encoding": "base64"}


def clock(chain):
    return Clock.from_bytes(base64.b64decode(chain.value("getAccountInfo", sysvar.CLOCK, BASE64)["data"][0]))


def listed(chain, program, *filters):
    found = chain.call("getProgramAccounts", program, {**BASE64, "filters": filters})
    return {Pubkey.from_string(each["pubkey"]) for each in found}


def test_solders_parses_every_reply(chain):
    payer = chain.payer.pubkey()
    mint = chain.mint()
    holding, signature = chain.holding(mint, payer, 5)
    calls = {
        "getAccountInfo": [holding, BASE64],
        "getBalance": [payer],
        "getBlockHeight": [],
        "getBlockTime": [1],
        "getEpochInfo": [],
        "getEpochSchedule": [],
        "getFeeForMessage": [encode(chain.payment().message)],
        "getFirstAvailableBlock": [],
        "getGenesisHash": [],
        "getHealth": [],
        "getIdentity": [],
        "getLatestBlockhash": [],
        "getMinimumBalanceForRentExemption": [100],
        "getMultipleAccounts": [[payer, Keypair().pubkey()]],
        "getProgramAccounts": [TOKEN_PROGRAM_ID, BASE64],
        "getSignatureStatuses": [[signature], {"searchTransactionHistory": True}],
        "getSignaturesForAddress": [payer],
        "getSlot": [],
        "getTokenAccountBalance": [holding],
        "getTokenAccountsByOwner": [payer, {"mint": mint}, BASE64],
        "getTokenSupply": [mint],
        "getTransaction": [signature],
        "getTransactionCount": [],
        "getVersion": [],
        "isBlockhashValid": [payer],
        "minimumLedgerSlot": [],
        "requestAirdrop": [payer, SOL],
    }
    for method, params in calls.items():
        kind = getattr(responses, f"{method[0].upper()}{method[1:]}Resp")
        parsed = kind.from_json(chain.raw(method, *params))
        assert isinstance(parsed, kind), method
        assert parsed.value is not None, method


@pytest.mark.parametrize(("speed", "slots"), [(1, 25), (50, 200)])
def test_the_clock_follows_real_time_at_its_speed(speed, slots):
    chain = Chain(speed)
    before = clock(chain)
    chain.wait(10.001)
    after = clock(chain)
    assert after.slot - before.slot == slots
    assert after.unix_timestamp - before.unix_timestamp in (10 * speed, 10 * speed + 1)
    assert chain.call("getSlot") == after.slot
    assert chain.call("getBlockTime", before.slot) == before.unix_timestamp
    assert chain.call("getBlockTime", after.slot) == after.unix_timestamp
    future = responses.GetBlockTimeResp.from_json(chain.raw("getBlockTime", after.slot + 1))
    assert isinstance(future, errors.BlockNotAvailableMessage)


def test_a_slot_names_one_state(chain):
    before = chain.call("getBalance", chain.payer.pubkey())
    chain.send(chain.payment())
    assert chain.call("getBalance", chain.payer.pubkey())["context"]["slot"] > before["context"]["slot"]


def test_each_network_has_its_own_genesis_hash(chain):
    assert chain.call("getGenesisHash") != Chain().call("getGenesisHash")


def test_encodings_and_slices(chain):
    mint = chain.mint()
    holding, _ = chain.holding(mint, chain.payer.pubkey())

    def data(**config):
        return chain.value("getAccountInfo", holding, config)["data"]

    whole = base64.b64decode(data(**BASE64)[0])
    assert whole[:32] == bytes(mint)
    assert zstandard.decompress(base64.b64decode(data(encoding="base64+zstd")[0])) == whole
    first = {"offset": 0, "length": 32}
    assert data(dataSlice=first) == str(mint)
    assert data(dataSlice=first, encoding="base58") == [str(mint), "base58"]
    assert data(dataSlice={"offset": 2**63, "length": 2**63}, **BASE64) == ["", "base64"]
    assert chain.error("getAccountInfo", holding, {"encoding": "base58"})["code"] == -32600


def test_json_parsed_knows_tokens_and_the_clock_and_falls_back_to_base64(chain):
    mint = chain.mint()
    holding, _ = chain.holding(mint, chain.payer.pubkey(), 1_500_000)
    opaque = chain.allocate(3, Pubkey.new_unique())
    accounts = chain.value(
        "getMultipleAccounts", [mint, holding, sysvar.CLOCK, opaque], {"encoding": "jsonParsed"}
    )
    *parsed, fallback = (account["data"] for account in accounts)
    mint_info, holding_info, clock_info = (data["parsed"]["info"] for data in parsed)
    assert (mint_info["supply"], mint_info["mintAuthority"]) == ("1500000", str(chain.payer.pubkey()))
    assert holding_info["tokenAmount"]["uiAmountString"] == "1.5"
    assert clock_info["slot"] == chain.call("getSlot")
    assert fallback == ["AAAA", "base64"]


def test_token_balances(chain):
    mint, other = chain.mint(decimals=0), chain.mint()
    owner = Keypair().pubkey()
    holding, _ = chain.holding(mint, owner, 100)
    chain.holding(other, owner)
    chain.holding(mint, Keypair().pubkey())
    amount = {"amount": "100", "decimals": 0, "uiAmount": 100, "uiAmountString": "100"}
    assert chain.value("getTokenAccountBalance", holding) == chain.value("getTokenSupply", mint) == amount
    assert len(chain.value("getTokenAccountsByOwner", owner, {"mint": mint}, BASE64)) == 1
    assert len(chain.value("getTokenAccountsByOwner", owner, {"programId": TOKEN_PROGRAM_ID}, BASE64)) == 2
    assert "not a Token account" in chain.error("getTokenAccountBalance", mint)["message"]
    assert "could not find account" in chain.error("getTokenAccountBalance", owner)["message"]


def test_filters_select_program_accounts(chain):
    mint, owner = chain.mint(), Keypair().pubkey()
    theirs, _ = chain.holding(mint, owner)
    ours, _ = chain.holding(mint, chain.payer.pubkey())
    assert listed(chain, TOKEN_PROGRAM_ID) == {mint, theirs, ours}
    assert listed(chain, TOKEN_PROGRAM_ID, {"dataSize": 165}) == {theirs, ours}
    for spelling in ({"bytes": owner}, {"bytes": encode(owner), **BASE64}, {"bytes": list(bytes(owner))}):
        by_owner = {"memcmp": {"offset": 32, **spelling}}
        assert listed(chain, TOKEN_PROGRAM_ID, by_owner) == {theirs}
        assert listed(chain, TOKEN_PROGRAM_ID, by_owner, {"dataSize": 82}) == set()
    reply = chain.raw("getProgramAccounts", TOKEN_PROGRAM_ID, {**BASE64, "withContext": True})
    assert len(responses.GetProgramAccountsWithContextResp.from_json(reply).value) == 3


def test_a_closed_account_is_gone_and_can_be_made_again(chain):
    payer, mint = chain.payer.pubkey(), chain.mint()
    holding, _ = chain.holding(mint, payer)
    chain.run(token.close_account(token.CloseAccountParams(TOKEN_PROGRAM_ID, holding, payer, payer)))
    assert chain.value("getAccountInfo", holding) is None
    assert listed(chain, TOKEN_PROGRAM_ID) == {mint}
    chain.holding(mint, payer)
    assert listed(chain, TOKEN_PROGRAM_ID) == {mint, holding}


def test_an_account_follows_its_owner_and_a_failed_creation_leaves_none(chain):
    program, wallet, unborn = Pubkey.new_unique(), chain.wallet(), Keypair()
    chain.run(assign({"pubkey": wallet.pubkey(), "owner": program}), signers=[wallet])
    overspend = pay(chain.payer, wallet.pubkey(), 2000 * SOL)
    chain.send(
        chain.sign(chain.creation(unborn, 8, program), overspend, signers=[unborn]), skipPreflight=True
    )
    assert listed(chain, program) == {wallet.pubkey()}
    assert wallet.pubkey() not in listed(chain, Pubkey.default())


def test_min_context_slot(chain):
    slot = chain.call("getSlot")
    assert chain.value("getBalance", chain.payer.pubkey(), {"minContextSlot": slot}) == 1000 * SOL
    reply = chain.raw("getAccountInfo", chain.payer.pubkey(), {"minContextSlot": slot + 1})
    error = responses.GetAccountInfoResp.from_json(reply)
    assert isinstance(error, errors.MinContextSlotNotReachedMessage)
    assert error.data.context_slot == slot


def test_a_reply_has_a_size_limit(chain, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_BYTES", limits.MIB)
    large = chain.allocate(119_000, Pubkey.new_unique())
    assert "would exceed 1 MiB" in chain.error("getMultipleAccounts", [large] * 10)["message"]
    assert (
        len(chain.value("getMultipleAccounts", [large] * 10, {"dataSlice": {"offset": 0, "length": 8}})) == 10
    )
