import base64
import copy
import zlib

import pytest
from solders.pubkey import Pubkey

from chain_client.idl.document import Idl
from chain_client.idl.program import DecodeError, Program, load
from tests import conformance

PROGRAM = load("coordinator")
INSTRUCTIONS = conformance.load("coordinator/instructions.json")
ERRORS = conformance.load("coordinator/errors.json")
LAYOUT = conformance.load("coordinator/layout.json")
IMAGES = conformance.load("coordinator/account-images.json")


def build(name, arguments):
    names = [account["name"] for account in PROGRAM.idl.instructions[name]["accounts"]]
    return PROGRAM.instruction(name, {name: Pubkey.new_unique() for name in names}, **arguments)


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if isinstance(value, Pubkey) else value


@pytest.mark.parametrize("expected", INSTRUCTIONS["instructions"], ids=lambda entry: entry["name"])
def test_instruction_is_declared_as_upstream_declares_it(expected):
    entry = PROGRAM.idl.instructions[expected["name"]]
    assert bytes(entry["discriminator"]).hex() == expected["discriminator"]
    assert [a["name"] for a in entry["args"]] == [a["name"] for a in expected["args"]]
    assert [{"signer": False, "writable": False} | a for a in expected["accounts"]] == [
        {"name": a["name"], "signer": a.get("signer", False), "writable": a.get("writable", False)}
        for a in entry["accounts"]
    ]


@pytest.mark.parametrize("case", INSTRUCTIONS["cases"], ids=lambda case: case["instruction"])
def test_arguments_encode_and_decode(case):
    assert build(case["instruction"], case["args"]).data.hex() == case["data"]
    assert as_json(PROGRAM.decode_arguments(bytes.fromhex(case["data"]))) == case["args"]


@pytest.mark.parametrize("case", IMAGES["models"])
def test_model_in_borsh(case):
    data = build("update", {"metadata": None, "config": None, "model": case["model"], "progress": None}).data
    assert data[11:-1].hex() == case["borsh"]


@pytest.mark.parametrize("error", ERRORS["program"] + ERRORS["anchor"], ids=lambda error: error["name"])
def test_error_has_its_name_and_a_message(error):
    name, message = PROGRAM.error(error["code"])
    assert name == error["name"]
    assert " " in message


def test_unknown_error_code():
    assert PROGRAM.error(6000 + len(ERRORS["program"])) is None


def test_address_and_account_discriminators():
    assert str(PROGRAM.address) == LAYOUT["program_id"]
    assert {a["name"]: bytes(a["discriminator"]).hex() for a in PROGRAM.idl.content["accounts"]} == {
        "CoordinatorAccount": LAYOUT["coordinator_account"]["discriminator"],
        "CoordinatorInstance": LAYOUT["instance_account"]["discriminator"],
    }


def test_text_and_lists_are_never_cut():
    with pytest.raises(ValueError, match="65 bytes"):
        build("checkpoint", {"repo": {"Hub": {"repo_id": "x" * 65, "revision": None}}})
    witness = next(case["args"] for case in INSTRUCTIONS["cases"] if case["instruction"] == "witness")
    with pytest.raises(ValueError, match="17 items"):
        build("witness", witness | {"metadata": witness["metadata"] | {"prompt_results": [1] * 17}})


def test_damaged_data_is_a_decode_error():
    for case in INSTRUCTIONS["cases"]:
        with pytest.raises(DecodeError):
            PROGRAM.decode_arguments(bytes.fromhex(case["data"])[:-1])
    with pytest.raises(DecodeError):
        PROGRAM.decode_arguments(build("checkpoint", {"repo": "Ephemeral"}).data[:8] + b"\x09")


@pytest.fixture(scope="module")
def borsh_only():
    """Reads the zero-copy account as Borsh, which is what Anchor's JavaScript client does."""
    content = copy.deepcopy(PROGRAM.idl.content)
    for entry in content["types"]:
        entry.pop("serialization", None)
    return Program(Idl(content))


def without_padding(value):
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {k: without_padding(v) for k, v in value.items() if not k.startswith(("padding", "_unused"))}
    if "is_some" in kept:
        return kept["value"] if kept["is_some"] else None
    if list(kept.values()) == [{}]:
        return next(iter(kept))
    return kept["value"] if list(kept) == ["value"] else kept


def raw(image):
    return zlib.decompress(base64.b64decode(image["zlib_base64"]))


@pytest.mark.parametrize("image", IMAGES["images"], ids=lambda image: image["trace"])
def test_stored_types_describe_the_account(borsh_only, image):
    decoded = as_json(borsh_only.decode_account("CoordinatorAccount", raw(image)))
    assert without_padding(decoded) == without_padding(image["decoded"])


@pytest.mark.parametrize("case", IMAGES["models"])
def test_stored_types_describe_every_variant(borsh_only, case):
    account = bytearray(raw(IMAGES["images"][0]))
    account[416:968] = bytes.fromhex(case["memory"])
    decoded = borsh_only.decode_account("CoordinatorAccount", bytes(account))
    assert without_padding(as_json(decoded["state"]["coordinator"]["model"])) == case["model"]
    assert decoded["nonce"] == IMAGES["images"][0]["decoded"]["nonce"]
