import math
from dataclasses import replace

import pytest
from solders.account import Account
from solders.pubkey import Pubkey

from chain_client.chain.programs import authorizer
from chain_client.chain.programs.coordinator.history import decode_metadata
from chain_client.chain.programs.coordinator.run import PROGRAM, Run, instance_address
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.protocol import state
from chain_client.protocol.committee import Committee
from chain_client.protocol.model import CheckpointLocation, Model
from chain_client.runfile.from_plain import from_plain
from tests import conformance

INSTRUCTIONS = conformance.load("coordinator/instructions.json")
ABI = conformance.load("programs/abi.json")
AUTHORIZER = ABI["programs"]["authorizer"]
key = Pubkey.from_string

USER, AUTHORIZATION, INSTANCE, ACCOUNT, OWNER = (Pubkey.new_unique() for _ in range(5))
OFFLINE = Connection(Endpoint.parse("localhost"))
RUN = Run(OFFLINE, "run", INSTANCE, ACCOUNT, OWNER, OWNER)
UPDATE_PARTS = {
    "metadata": state.RunMetadata,
    "config": state.CoordinatorConfig,
    "model": Model,
    "progress": state.CoordinatorProgress,
}


def build(name, args):
    match name:
        case "init_coordinator":
            params = args["params"]
            owners = key(params["main_authority"]), key(params["join_authority"])
            return Run(OFFLINE, params["run_id"], INSTANCE, ACCOUNT, *owners).init(
                USER, params["client_version"]
            )
        case "free_coordinator":
            return RUN.free(USER)
        case "update":
            return RUN.update(**{part: from_plain(kind, args[part]) for part, kind in UPDATE_PARTS.items()})
        case "join_run":
            return RUN.join(from_plain(state.NodeIdentity, args["params"]["client_id"]), AUTHORIZATION)
        case "tick":
            return RUN.tick(USER)
        case "witness":
            return RUN.witness(USER, from_plain(state.Witness, args), decode_metadata(args["metadata"]))
        case "warmup_witness":
            return RUN.warmup_witness(USER, from_plain(state.Witness, args))
        case "health_check":
            accused = from_plain(state.NodeIdentity, args["id"])
            return RUN.health_check(
                USER, accused, Committee[args["committee"]], args["position"], args["index"]
            )
        case "checkpoint":
            return RUN.checkpoint(USER, from_plain(CheckpointLocation, args["repo"]))
    return getattr(RUN, name)(*args.values())


@pytest.mark.parametrize("case", INSTRUCTIONS["cases"], ids=lambda case: case["instruction"])
def test_coordinator_instruction(case):
    name = case["instruction"]
    instruction = build(name, case["args"])
    assert (instruction.program_id, instruction.data.hex()) == (PROGRAM.address, case["data"])

    user = (
        Pubkey(bytes.fromhex(case["args"]["params"]["client_id"]["signer"])) if name == "join_run" else USER
    )
    keys = {"user": user, "payer": USER, "spill": USER, "authority": OWNER, "authorization": AUTHORIZATION}
    keys |= {
        "coordinator_instance": INSTANCE,
        "coordinator_account": ACCOUNT,
        "system_program": Pubkey.default(),
    }
    expected = next(entry["accounts"] for entry in INSTRUCTIONS["instructions"] if entry["name"] == name)
    assert [(meta.pubkey, meta.is_signer, meta.is_writable) for meta in instruction.accounts] == [
        (keys[account["name"]], account["signer"], account["writable"]) for account in expected
    ]


@pytest.mark.parametrize("case", conformance.load("coordinator/layout.json")["instance_addresses"])
def test_instance_address(case):
    assert str(instance_address(case["run_id"])) == case["address"]


def test_no_metadata_is_too_wild_to_send():
    args = next(case["args"] for case in INSTRUCTIONS["cases"] if case["instruction"] == "witness")
    wild = state.WitnessMetadata(3, math.nan, 1e300, math.nan, -1e300, (("é" * 17, math.nan),) * 9, (7,) * 20)
    data = RUN.witness(USER, from_plain(state.Witness, args), wild).data
    largest = 3.4028234663852886e38
    assert decode_metadata(PROGRAM.decode_arguments(data)["metadata"]) == replace(
        wild,
        tokens_per_sec=0,
        bandwidth_per_sec=largest,
        loss=math.inf,
        efficiency=-largest,
        evals=(("é" * 16, 0),) * 8,
        prompt_results=(7,) * 16,
    )


def build_authorizer(name, keys, params):
    # Every example is about the authorization that the first one creates.
    first = AUTHORIZER["instructions"][0]["examples"][0]
    grant = authorizer.Grant(OFFLINE, key(first["account_keys"][1]), key(first["params"]["grantee"]))
    match name:
        case "authorization_create":
            return grant.create(keys[0])
        case "authorization_grantor_update":
            return grant.set_active(params["active"])
        case "authorization_grantee_update":
            added = [key(text) for text in params["delegates_added"]]
            return grant.add_delegates(keys[0], added, params["delegates_clear"])
    accounts = dict(zip(("grantor", "spill", "authorization"), keys, strict=False))
    return OFFLINE.programs.authorizer.instruction(name, accounts, params={})


@pytest.mark.parametrize("entry", AUTHORIZER["instructions"], ids=lambda entry: entry["name"])
def test_authorizer_instruction(entry):
    for example in entry["examples"]:
        keys = [key(text) for text in example["account_keys"]]
        instruction = build_authorizer(entry["name"], keys, example["params"])
        assert str(instruction.program_id) == AUTHORIZER["program_id"]
        assert instruction.data.hex() == example["data_hex"]
        assert OFFLINE.programs.authorizer.instruction_name(instruction.data) == entry["name"]
        assert [(meta.pubkey, meta.is_signer, meta.is_writable) for meta in instruction.accounts] == [
            (address, account["signer"], account["writable"])
            for address, account in zip(keys, entry["accounts"], strict=True)
        ]


def test_authorization_account():
    example = AUTHORIZER["accounts"][0]["example"]
    values = example["values"]
    account = Account(1, bytes.fromhex(example["data_hex"]), OFFLINE.programs.authorizer.address)
    assert authorizer.decode_authorization(account, OFFLINE.programs.authorizer) == authorizer.Authorization(
        values["bump"],
        key(values["grantor"]),
        key(values["grantee"]),
        bytes.fromhex(values["scope"]),
        values["active"],
        tuple(map(key, values["delegates"])),
        values["grantor_update_unix_timestamp"],
    )


@pytest.mark.parametrize(
    "case", [c for c in ABI["pda_examples"] if c["program_id"] == AUTHORIZER["program_id"]]
)
def test_authorization_address(case):
    _, grantor, grantee, scope = map(bytes.fromhex, case["seeds_hex"])
    assert str(authorizer.Grant(OFFLINE, Pubkey(grantor), Pubkey(grantee), scope).address) == case["address"]


@pytest.mark.parametrize(
    "error", AUTHORIZER["errors"] + ABI["framework_errors"], ids=lambda error: error["name"]
)
def test_authorizer_error(error):
    assert OFFLINE.programs.authorizer.error(error["code"])[0] == error["name"]
