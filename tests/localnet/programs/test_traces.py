"""Whole runs recorded from Psyche's coordinator give the same result and the same bytes at every step."""

import hashlib

import pytest
from solders.instruction import Instruction
from solders.pubkey import Pubkey

from tests import conformance
from tests.localnet.programs.harness import AUTHORIZER, COMPUTE_LIMIT, COORDINATOR, SYSTEM, Chain, meta

TRACES = sorted(path.name for path in conformance.path("coordinator/traces").glob("*.json"))


def set_up(chain, trace):
    """Returns the address of every name that the steps use."""
    named = {"instance": trace["instance"]["address"], **trace.get("other_addresses", {})}
    addresses = {name: Pubkey.from_string(address) for name, address in named.items()}
    addresses["system_program"] = SYSTEM
    for name, key in trace["keys"].items():
        addresses[name] = chain.wallet(bytes.fromhex(key["seed"])).pubkey()
    for name, size in trace["preallocated"].items():
        chain.put(addresses[name], bytes(size), COORDINATOR)
    for name, authorization in trace["authorizations"].items():
        addresses[name] = Pubkey.from_string(authorization["address"])
        chain.put(addresses[name], bytes.fromhex(authorization["data"]), AUTHORIZER)
    return addresses


@pytest.mark.parametrize("name", TRACES)
def test_trace_replays(name):
    trace = conformance.load(f"coordinator/traces/{name}")
    chain = Chain()
    addresses = set_up(chain, trace)
    for number, step in enumerate(trace["steps"]):
        chain.set_clock(step["unix_timestamp"], step["slot"])
        accounts = [meta(addresses[key], flags) for key, flags in step["accounts"]]
        call = Instruction(COORDINATOR, bytes.fromhex(step["data"]), accounts)
        outcome = chain.send(call, fee_payer=addresses[step["signer"]])

        where = f"step {number}, {step['instruction']}: {outcome.logs}"
        assert outcome.result == step.get("code", step["result"]), where
        assert outcome.compute_units <= COMPUTE_LIMIT, where
        if "code" in step:
            logged = f"Error Code: {step['result']}. Error Number: {step['code']}. Error Message: "
            assert any(logged in line for line in outcome.logs), where
        if "digest" in step:
            assert hashlib.sha256(chain.data(addresses["coordinator"])).hexdigest() == step["digest"], where
        if "instance_data" in step:
            assert chain.data(accounts[1].pubkey).hex() == step["instance_data"], where
        if step.get("closed"):
            assert [chain.data(each.pubkey) for each in accounts[2:4]] == [None, None], where
