"""Accounts, as an RPC endpoint may report them. The first byte chooses the decoder.

The coordinator's is too long to mutate whole, so its input is a list of patches to a real one.
"""

import struct
from functools import cache

from chain_client.idl.program import DecodeError, load
from chain_client.protocol.layout import ACCOUNT_SIZE, AccountError, decode_coordinator
from chain_client.protocol.state import MAX_CLIENTS, MAX_WITNESSES
from tests.localnet.programs.harness import Chain, discriminator, vector
from tests.localnet.programs.runs import Run

PATCHED, RAW = range(2)
PATCH = struct.Struct("<I4s")
KEY = b"k" * 32
BORSH = [
    (
        "authorizer",
        "Authorization",
        b"\1" + KEY * 2 + vector(b"Join") + b"\1" + vector(KEY * 2, 32) + bytes(8),
    ),
    ("coordinator", "CoordinatorInstance", b"\1" + KEY * 3 + vector(b"run")),
    ("mining_pool", "Pool", bytes(600)),
    ("mining_pool", "Lender", bytes(17)),
    ("treasurer", "Run", bytes(185)),
    ("treasurer", "Participant", bytes(17)),
]
# The header, the model and the config; each list's length; the epoch's own fields.
LANDMARKS = [0, 8, *range(408, 1048, 4), *range(15128, 57496, 14112), 75928, 94368, 94376, 94384, 119000]


@cache
def mid_run_account():
    run = Run(Chain()).start(clients=2, epoch_time=1000).advance_to("Witness").advance_to("Witness")
    return run.chain.data(run.address)


def seeds():
    yield bytes([PATCHED])
    for offset in LANDMARKS:
        yield bytes([PATCHED]) + PATCH.pack(offset, mid_run_account()[offset : offset + 4])
    yield bytes([RAW]) + mid_run_account()[:64]
    for choice, (_, name, body) in enumerate(BORSH, RAW + 1):
        yield bytes([choice]) + discriminator(f"account:{name}") + body


def decode(choice, data):
    choice %= RAW + 1 + len(BORSH)
    try:
        if choice <= RAW:
            check_coordinator(patched(data) if choice == PATCHED else data)
        else:
            program, name, _ = BORSH[choice - RAW - 1]
            assert isinstance(load(program).decode_account(name, data), dict)
    except (AccountError, DecodeError):
        return False
    return True


def patched(patches):
    """A single byte left over after the last patch is appended, so that the length varies too."""
    account, whole = bytearray(mid_run_account()), len(patches) - len(patches) % PATCH.size
    for offset, replacement in PATCH.iter_unpack(patches[:whole]):
        offset %= ACCOUNT_SIZE - 3
        account[offset : offset + 4] = replacement
    return bytes(account) + (patches[whole:] if len(patches) - whole == 1 else b"")


def check_coordinator(data):
    state = decode_coordinator(data).state
    epoch = state.coordinator.epoch_state
    assert max(map(len, [epoch.clients, epoch.exited_clients, state.clients_state.clients])) <= MAX_CLIENTS
    assert len(epoch.current_round.witnesses) <= MAX_WITNESSES
