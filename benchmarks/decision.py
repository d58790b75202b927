"""Decoding an account update and deciding what to do, with 256 clients, beside a plain `construct` parse.

python -m benchmarks.decision

The update is the costliest: it opens a round, so the client draws the committee and the batches, counts
32 witnesses' votes on 256 results, and looks for an absent client. As in a run, the decoder has seen the
lists' entries in earlier updates.
"""

import copy
import random
import struct
import time
from statistics import median

from construct import Bytes, Int8ul, Int16ul, Int32ul, Int64ul, Padding, Struct

from chain_client import decode_coordinator
from chain_client.protocol import duties
from chain_client.protocol.announcements import Announcement, Kind, ResultClaim
from chain_client.protocol.bloom import Bloom, random_keys
from chain_client.protocol.epoch import Epoch
from chain_client.protocol.state import MAX_CLIENTS, MAX_WITNESSES, NodeIdentity
from chain_client.protocol.tick_and_join import join_is_due, tick_time
from chain_client.protocol.witness import participant_key
from tests.protocol.states import BLANK

REPEATS = 15
SOURCE = random.Random(0)
CLIENTS = [NodeIdentity(SOURCE.randbytes(32), SOURCE.randbytes(32)) for _ in range(MAX_CLIENTS)]
CLAIMS = [[ResultClaim(SOURCE.randbytes(32), SOURCE.randbytes(32), 1) for _ in CLIENTS] for _ in range(2)]

# The lists field by field, and the few hundred bytes of settings not at all, which flatters it.
_ID = Struct(signer=Bytes(32), p2p_identity=Bytes(32))
_BLOOM = Struct(keys=Int64ul[8], bits=Int64ul[16])
_PROOF = Struct(position=Int64ul, index=Int64ul, witness=Int8ul, _=Padding(7))
_WITNESS = Struct(proof=_PROOF, participants=_BLOOM, broadcasts=_BLOOM, merkle=Bytes(32))
_ROUND = Struct(
    witnesses=_WITNESS[32], length=Int64ul, index=Int64ul, seed=Int64ul, height=Int32ul, sizes=Int16ul[2]
)
_MEMBERS = Struct(slots=Struct(id=_ID, state=Int8ul, _=Padding(3), exited=Int32ul)[256], length=Int64ul)
_ROSTER = Struct(id=_ID, _=Padding(8), earned=Int64ul, slashed=Int64ul, active=Int64ul)[256]
PLAIN = Struct(
    head=Bytes(1048), rounds=_ROUND[4], lists=_MEMBERS[2], middle=Bytes(48), roster=_ROSTER, tail=Bytes(160)
)


def witness(index, height):
    items = [participant_key(client.signer) for client in CLIENTS], [c.commitment for c in CLAIMS[height % 2]]
    filters = [Bloom.of(each, random_keys(SOURCE)) for each in items]
    return struct.pack("<3Q48Q32x", index, index, 1, *(word for f in filters for word in f.keys + f.bits))


def account(height):
    """In RoundTrain, with 32 witnesses in each earlier round of the ring."""
    data = bytearray(BLANK)
    struct.pack_into("<B15xI", data, 408, 3, 2048)
    struct.pack_into("<d", data, 888, 4e-4)
    struct.pack_into("<6QI5H", data, 968, 60, 60, 60, 1, 0, 3600, 10**6, 32, 32, 32, 2048, 2048)
    for past in range(max(height - 3, 0), height + 1):
        start, count = 1048 + past % 4 * 14112, MAX_WITNESSES * (past < height)
        data[start : start + 440 * count] = b"".join(witness(i, past - 1) for i in range(count))
        struct.pack_into("<3QIH", data, start + 14080, count, 2048 * past, past + 1, past, MAX_CLIENTS)
    for index, client in enumerate(CLIENTS):
        for start in (57496 + 72 * index, 94424 + 96 * index):
            data[start : start + 64] = client.signer + client.p2p_identity
    for offset, value in ((75928, MAX_CLIENTS), (119000, MAX_CLIENTS), (119008, 1), (94392, 1000)):
        struct.pack_into("<Q", data, offset, value)
    struct.pack_into("<2I", data, 94376, height % 4, 1)
    return bytes(data)


def decide(epoch, data):
    state = decode_coordinator(data).state
    epoch.observe(state)
    return list(epoch.due()), tick_time(state, epoch.me), join_is_due(state, CLIENTS[0])


def follow_until(height):
    epoch = Epoch(CLIENTS[0].signer, decode_coordinator(account(0)).state)
    epoch.loaded(bytes(32))
    for past in range(height):
        for duty in decide(epoch, account(past))[0]:
            if isinstance(duty, duties.Apply):
                epoch.did_apply(duty)
        for client, claim in zip(CLIENTS, CLAIMS[past % 2], strict=True):
            result = Announcement(client.signer, epoch.id, past, Kind.RESULT, None, claim)
            epoch.announced(result)
            epoch.received(result, 0)
    return epoch


def timed(work, *arguments):
    began = time.process_time()
    result = work(*arguments)
    return time.process_time() - began, result


def main():
    epoch, update, plain, ours = follow_until(3), account(3), [], []
    for _ in range(REPEATS):
        plain.append(timed(PLAIN.parse, update)[0])
        seconds, (due, *_) = timed(decide, copy.deepcopy(epoch), update)
        ours.append(seconds)
        assert len(next(duty for duty in due if isinstance(duty, duties.Apply)).results) == MAX_CLIENTS
    print(f"Plain parse: {median(plain) * 1e3:.1f} ms. Decode and decide: {median(ours) * 1e3:.1f} ms.")
    print(f"Ratio: {median(ours) / median(plain):.2f}")


if __name__ == "__main__":
    main()
