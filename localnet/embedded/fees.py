"""What a message costs."""

from dataclasses import dataclass

from solders import compute_budget
from solders.message import VersionedMessage
from solders.pubkey import Pubkey

LAMPORTS_PER_SIGNATURE = 5000
_DEFAULT_UNITS_PER_INSTRUCTION = 200_000
_MAX_UNITS = 1_400_000
_SET_UNIT_LIMIT, _SET_UNIT_PRICE = b"\x02", b"\x03"
# The first byte of these programs' data counts the signatures that they verify.
_PRECOMPILES = {
    Pubkey.from_string("Ed25519SigVerify111111111111111111111111111"),
    Pubkey.from_string("KeccakSecp256k11111111111111111111111111111"),
}


@dataclass(frozen=True, slots=True)
class Fee:
    base: int
    priority: int
    unit_price: int  # micro-lamports

    @property
    def total(self) -> int:
        return min(self.base + self.priority, 2**64 - 1)


def fee_for(message: VersionedMessage) -> Fee:
    signatures = message.header.num_required_signatures
    keys = message.account_keys
    default_units, unit_limit, unit_price = 0, None, 0
    for instruction in message.instructions:
        program, data = keys[instruction.program_id_index], instruction.data
        if program != compute_budget.ID:
            default_units += _DEFAULT_UNITS_PER_INSTRUCTION
            if program in _PRECOMPILES and data:
                signatures += data[0]
        elif data.startswith(_SET_UNIT_LIMIT):
            unit_limit = int.from_bytes(data[1:5], "little")
        elif data.startswith(_SET_UNIT_PRICE):
            unit_price = int.from_bytes(data[1:9], "little")
    units = min(_MAX_UNITS, default_units if unit_limit is None else unit_limit)
    return Fee(signatures * LAMPORTS_PER_SIGNATURE, -(-units * unit_price // 1_000_000), unit_price)
