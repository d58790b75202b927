"""A dishonest client: an honest node, whose replies to half of its peers carry another signed result."""

from dataclasses import replace
from hashlib import sha256

from chain_client.protocol.announcements import ResultClaim
from chain_client.swarm.messages import ANNOUNCEMENTS, REQUEST, GetPayload, MessageSigner, PollAnnouncements
from tests.simulation.trainer import SCHEMA, digest, make_payload
from trainer.distro.payload import write_header


class Equivocator:
    def __init__(self, identity, run, source):
        self._signer, self._source = MessageSigner(identity, run), source
        self._claims, self._payloads = (
            {},
            {},
        )  # of the second results: by the first's digest, and by their own

    def fork(self, payload):
        """Makes a second result for the batch. Returns its claim, and whether only its nonce differs."""
        header, variant = SCHEMA.check(payload), self._source.choice(["content", "nonce", "malformed"])
        commitment, other = header.commitment, payload[:-1]
        if variant == "content":
            other = make_payload(digest(payload), header.step, header.batch, header.trainer_nonce)
            commitment = SCHEMA.check(other).commitment
        elif variant == "nonce":  # which the commitment does not cover
            other = with_nonce(payload, header, 0 if header.trainer_nonce else 1)
        claim = ResultClaim(commitment, sha256(other).digest(), len(other))
        self._claims[sha256(payload).digest()], self._payloads[claim.digest] = claim, other
        return claim, variant == "nonce"

    def tamper(self, asker, message, reply):
        match REQUEST.decode(message) if self._claims else None:
            case GetPayload(wanted):
                return self._payloads.get(wanted, reply)
            case PollAnnouncements() if reply and asker % 2:
                return ANNOUNCEMENTS.encode(tuple(map(self._swap, ANNOUNCEMENTS.decode(reply))))
        return reply

    def _swap(self, announcement):
        claim = announcement.claim and self._claims.get(announcement.claim.digest)
        return self._signer.sign(replace(announcement, claim=claim)) if claim else announcement


def with_nonce(payload, header, nonce):
    content = payload.removeprefix(write_header(header.step, header.trainer_nonce, header.batch))
    return write_header(header.step, nonce, header.batch) + content
