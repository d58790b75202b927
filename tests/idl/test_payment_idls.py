"""The mining pool's and the treasurer's IDLs, against upstream's worked examples."""

import pytest
from solders.instruction import AccountMeta
from solders.pubkey import Pubkey

from chain_client.idl.program import DecodeError, load
from tests import conformance

ABI = conformance.load("programs/abi.json")
MODELS = conformance.load("coordinator/account-images.json")["models"]
NAMES = ("mining_pool", "treasurer")


def each(section):
    return [
        pytest.param(load(name), entry, id=entry["name"])
        for name in NAMES
        for entry in ABI["programs"][name][section]
    ]


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if isinstance(value, Pubkey) else value


def keys_by_role(described, example):
    keys = map(Pubkey.from_string, example["account_keys"])
    return dict(zip((role["name"] for role in described["accounts"]), keys, strict=True))


def derive(program, pda, keys, params):
    """An address from the seeds in the IDL, as Anchor's clients resolve it."""

    def seed(source):
        if source["kind"] == "const":
            return bytes(source["value"])
        if source["kind"] == "account":
            stored = Pubkey.from_string(ABI["example_keys"]["collateral_mint"])
            return bytes(stored if source["path"].endswith(".collateral_mint") else keys[source["path"]])
        value = params[source["path"].removeprefix("params.")]
        return value.encode() if isinstance(value, str) else value.to_bytes(8, "little")

    owner = Pubkey(seed(pda["program"])) if "program" in pda else program
    return Pubkey.find_program_address([seed(source) for source in pda["seeds"]], owner)[0]


@pytest.mark.parametrize("name", NAMES)
def test_the_program_is_declared_as_upstream_declares_it(name):
    content, expected = load(name).idl.content, ABI["programs"][name]
    assert (content["address"], content["metadata"]["name"]) == (expected["program_id"], expected["idl_name"])
    for section in ("instructions", "accounts"):
        declared = {entry["name"]: bytes(entry["discriminator"]).hex() for entry in content[section]}
        assert declared == {entry["name"]: entry["discriminator_hex"] for entry in expected[section]}


@pytest.mark.parametrize(("program", "described"), each("instructions"))
def test_instructions_encode_and_decode(program, described):
    fixed = {role["name"] for role in described["accounts"] if "address" in role}
    for example in described["examples"]:
        keys = keys_by_role(described, example)
        given = {role: key for role, key in keys.items() if role not in fixed}
        built = program.instruction(described["name"], given, params=example["params"])
        assert built.data.hex() == example["data_hex"]
        assert built.accounts == [
            AccountMeta(keys[role["name"]], role["signer"], role["writable"])
            for role in described["accounts"]
        ]
        assert as_json(program.decode_arguments(built.data)) == {"params": example["params"]}


@pytest.mark.parametrize(("program", "described"), each("instructions"))
def test_the_declared_seeds_derive_the_examples_addresses(program, described):
    example = described["examples"][0]
    keys = keys_by_role(described, example)
    for role in program.idl.instructions[described["name"]]["accounts"]:
        if "pda" in role:
            assert derive(program.address, role["pda"], keys, example["params"]) == keys[role["name"]]


def test_the_declared_seeds_derive_the_real_pool_and_its_vault():
    real = ABI["mainnet_observation"]
    roles = {role["name"]: role for role in load("mining_pool").idl.instructions["pool_create"]["accounts"]}
    keys = {role: Pubkey.from_string(real[role]) for role in ("pool", "pool_collateral", "collateral_mint")}
    keys["token_program"] = Pubkey.from_string(roles["token_program"]["address"])
    mainnet = Pubkey.from_string(real["program_id"])
    for role in ("pool", "pool_collateral"):
        assert derive(mainnet, roles[role]["pda"], keys, {"index": real["pool_index"]}) == keys[role]


@pytest.mark.parametrize(("program", "described"), each("accounts"))
def test_accounts_decode_despite_their_spare_bytes(program, described):
    data = bytes.fromhex(described["example"]["data_hex"])
    assert len(data) == described["allocated_bytes"] > described["used_bytes"]
    assert as_json(program.decode_account(described["name"], data)) == described["example"]["values"]
    with pytest.raises(DecodeError):
        program.decode_account(described["name"], data[: described["used_bytes"] - 1])


@pytest.mark.parametrize(("program", "error"), each("errors"))
def test_errors_have_their_names_and_a_message(program, error):
    name, message = program.error(error["code"])
    assert name == error["name"]
    assert " " in message


def test_the_treasurer_repeats_the_coordinators_types_exactly():
    ours, theirs = load("treasurer").idl.types, load("coordinator").idl.types
    shared = ours.keys() & theirs.keys()
    assert shared > {"RunMetadata", "CoordinatorConfig", "Model", "CoordinatorProgress"}
    assert [ours[name] for name in shared] == [theirs[name] for name in shared]


@pytest.mark.parametrize("case", MODELS)
def test_run_update_carries_every_kind_of_model(case):
    described = next(i for i in ABI["programs"]["treasurer"]["instructions"] if i["name"] == "run_update")
    nothing = described["examples"][0]
    params = nothing["params"] | {"model": case["model"]}
    data = load("treasurer").instruction("run_update", keys_by_role(described, nothing), params=params).data
    assert data[11:-5].hex() == case["borsh"]
    assert as_json(load("treasurer").decode_arguments(data)) == {"params": params}
