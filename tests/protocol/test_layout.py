import base64
import dataclasses
import random
import zlib

import pytest

from chain_client import decode_coordinator
from chain_client.protocol.layout import AccountError
from chain_client.protocol.state import RunState
from chain_client.protocol.tagged_enum import to_plain
from tests import conformance
from tests.protocol.states import BLANK


def patched(offset, data, account=BLANK):
    return account[:offset] + data + account[offset + len(data) :]


def test_a_real_dump_decodes_to_its_recorded_fields():
    dump = conformance.path("upstream-files/coordinator-account-v1.bin").read_bytes()
    recorded = conformance.load("upstream-files/coordinator-account-v1.json")["decoded"]
    assert to_plain(decode_coordinator(dump)) == recorded


def test_the_older_dump_is_refused_by_its_version():
    dump = conformance.path("upstream-files/coordinator-account-v0.bin").read_bytes()
    with pytest.raises(AccountError, match=r"version 0 .* create the run again"):
        decode_coordinator(dump)


def test_mid_run_images_decode():
    for image in conformance.load("coordinator/account-images.json")["images"]:
        account = zlib.decompress(base64.b64decode(image["zlib_base64"]))
        assert to_plain(decode_coordinator(account)) == image["decoded"], image["description"]


def test_every_model_variant_decodes():
    for case in conformance.load("coordinator/account-images.json")["models"]:
        account = decode_coordinator(patched(416, bytes.fromhex(case["memory"])))
        assert to_plain(account.state.coordinator.model) == case["model"]


def test_the_result_is_frozen():
    account = decode_coordinator(BLANK)
    assert account.state.coordinator.run_state is RunState.Uninitialized
    with pytest.raises(dataclasses.FrozenInstanceError):
        account.state.coordinator.progress.step = 2


@pytest.mark.parametrize(
    ("account", "complaint"),
    [
        (b"", "truncated, 0 bytes"),
        (BLANK[:-1], "truncated, 119159 bytes"),
        (BLANK + b"\0", "119161 bytes"),
        (patched(0, b"\1"), "not a coordinator account"),
        (patched(8, b"\2"), "version 2 .* upgrade"),
        (patched(408, b"\x08"), "run_state"),
        (patched(436, b"\x06"), "checkpoint"),
        (patched(75928, b"\x01\x01"), "impossible value"),
        (patched(94376, b"\x04"), "rounds_head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_account_gets_its_reason(account, complaint):
    with pytest.raises(AccountError, match=complaint):
        decode_coordinator(account)


def test_padding_dead_slots_and_text_after_a_zero_are_ignored():
    account = BLANK
    for offset, size in [(409, 7), (420, 4), (440, 132), (1048, 14080), (57496, 18432), (17, 63)]:
        account = patched(offset, b"\xff" * size, account)
    assert decode_coordinator(account) == decode_coordinator(BLANK)


def test_text_that_is_not_utf8_is_still_text():
    assert decode_coordinator(patched(16, b"a\xffb")).state.metadata.name == "a\ufffdb"


def test_damage_gives_an_account_or_an_account_error():
    source, outcomes = random.Random(0), set()
    for _ in range(300):
        offset = source.choice([source.randrange(400, 1048), source.randrange(94360, 94424)])
        try:
            outcomes.add(type(decode_coordinator(patched(offset, source.randbytes(3)))).__name__)
        except AccountError:
            outcomes.add("refused")
    assert outcomes == {"CoordinatorAccount", "refused"}
