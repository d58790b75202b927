"""Arguments decode exactly when Borsh would decode them."""

import math
import random
import struct

import pytest
from solders.instruction import Instruction

from tests import conformance
from tests.localnet.programs.harness import COORDINATOR, OK, discriminator, vector, with_data
from tests.localnet.programs.runs import config, hub, model, witness_bytes

UNKNOWN_INSTRUCTION, UNDECODABLE, TOO_FEW_ACCOUNTS = 101, 102, 3005

WITNESS = witness_bytes(0, 0)
ARGUMENTS = {
    "init_coordinator": bytes(64) + vector(b"run") + vector(b"1"),
    "update": b"\1" + bytes(360) + b"\1" + config() + b"\1" + model() + b"\1" + bytes(14),
    "update_client_version": vector(b"1"),
    "set_future_epoch_rates": (b"\1" + bytes(8)) * 2,
    "set_paused": b"\1",
    "join_run": bytes(64),
    "witness": WITNESS + bytes(389),
    "warmup_witness": WITNESS,
    "health_check": bytes(81),
    "checkpoint": hub(b"org/model"),
}


@pytest.fixture
def decodes(chain):
    """Arguments are decoded first, so a call without accounts gets further only if they do decode."""

    def send(name, arguments):
        call = Instruction(COORDINATOR, discriminator(f"global:{name}") + arguments, [])
        return {TOO_FEW_ACCOUNTS: True, UNDECODABLE: False}[chain.send(call).result]

    return send


def patched(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_every_byte_is_needed_and_more_are_ignored(decodes, name):
    whole = ARGUMENTS[name]
    assert decodes(name, whole)
    assert decodes(name, whole + b"\xff")
    assert not any(decodes(name, whole[:length]) for length in range(len(whole)))


def test_a_short_or_unknown_discriminator_names_no_instruction(chain, run):
    for data in (b"", run.tick().data[:7], bytes(8), discriminator("global:leave")):
        assert chain.send(with_data(run.tick(), data)).result == UNKNOWN_INSTRUCTION


@pytest.mark.parametrize(
    ("name", "offset", "last"),
    [("set_paused", 0, 1), ("set_future_epoch_rates", 9, 1), ("health_check", 64, 2), ("checkpoint", 0, 5)],
)
def test_bools_options_and_enums_have_a_last_value(decodes, name, offset, last):
    assert decodes(name, patched(ARGUMENTS[name], offset, bytes([last])))
    assert not decodes(name, patched(ARGUMENTS[name], offset, bytes([last + 1])))


@pytest.mark.parametrize(
    ("offset", "last"), [(0, 0), (9, 3), (10, 5), (75, 1), (76, 1), (77, 5), (78, 3), (99, 2), (110, 1)]
)
def test_so_has_each_tag_in_a_model(decodes, offset, last):
    def update(tag):
        return b"\0\0\1" + patched(model(), offset, bytes([tag])) + bytes(400)

    assert not decodes("update", update(last + 1))
    assert decodes("update", update(last)[: 4 + offset] + bytes(400))


def test_a_flag_may_be_any_byte(decodes):
    assert decodes("warmup_witness", patched(WITNESS, 16, b"\xff"))


@pytest.mark.parametrize("field", ["base_lr", "decay"])
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_model_may_hold_infinity_but_not_nan(decodes, field, value):
    assert decodes("update", b"\0\0\1" + model(**{field: value}) + b"\0") == math.isinf(value)


def test_only_the_floats_of_the_metadata_refuse_nan(decodes):
    smallest_nan = struct.pack("<I", 0x7F800001)
    refused = [
        offset
        for offset in range(386)
        if not decodes("witness", WITNESS + patched(bytes(389), offset, smallest_nan))
    ]
    assert refused == [4, 8, 12, *range(16 + 32, 304, 36), 385]


def test_a_string_cannot_claim_more_bytes_than_there_are(decodes):
    assert not decodes("update_client_version", b"\xff\xff\xff\xff" + b"text")


def test_strings_are_utf8_by_pythons_standard(decodes):
    rng = random.Random(0)
    leads = b"\x00\x7f\x80\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xf8\xff"
    followers = b"\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0"
    for lead in leads:
        for second in followers:
            for more in range(3):
                text = bytes([lead, second, *rng.choices(b"\x80\x80\xbf\xbf\x41", k=more)])
                is_utf8 = text.decode(errors="ignore").encode() == text
                # The trailing bytes would complete a sequence that the string cuts short.
                assert decodes("update_client_version", vector(text) + b"\x80\x80") == is_utf8, text


def test_psyches_own_encodings_decode(chain):
    for case in conformance.load("coordinator/instructions.json")["cases"]:
        call = Instruction(COORDINATOR, bytes.fromhex(case["data"]), [])
        assert chain.send(call).result == TOO_FEW_ACCOUNTS, case["args"]


def test_a_model_is_stored_as_psyche_stores_it(chain, run):
    chain.do(run.init_coordinator(), run.update(config=config(epoch_time=2**60)))
    stored = 0
    for case in conformance.load("coordinator/account-images.json")["models"]:
        result = chain.send(run.update(model=bytes.fromhex(case["borsh"]))).result
        assert result in (OK, 6005), case["model"]  # some fail the model check
        if result == OK:
            assert chain.data(run.address)[416:968].hex() == case["memory"], case["model"]
            stored += 1
    assert stored > 0
