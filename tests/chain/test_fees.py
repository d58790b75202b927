import base64

import pytest
from solders.transaction import Transaction

from chain_client.chain.errors import ProgramError
from chain_client.chain.tx.fees import Fees
from chain_client.chain.tx.sender import Sender
from chain_client.errors import UserError
from chain_client.protocol.bloom import Bloom
from chain_client.protocol.state import Witness, WitnessMetadata, WitnessProof
from tests.chain.support import new_run, refusal, result


@pytest.fixture
async def run(owner):
    return await new_run(owner)


@pytest.fixture
def tick(run, owner):
    return [run.tick(owner.payer.pubkey())]


def recent(*prices):
    return result([{"slot": slot, "prioritizationFee": price} for slot, price in enumerate(prices)])


def budget_of(encoded):
    """The compute limit, and the price."""
    instructions = Transaction.from_bytes(base64.b64decode(encoded)).message.instructions[1:]
    return [*(int.from_bytes(each.data[1:], "little") for each in instructions), 0][:2]


async def test_the_fee_paid_is_at_most_the_one_simulated(owner, connection, tick):
    sender, before = (
        Sender(connection, owner.payer, Fees(price=100_000)),
        await connection.balance(owner.payer.pubkey()),
    )
    fee = await sender.simulate(tick)
    assert fee == 5000 + 22_000
    assert await connection.balance(owner.payer.pubkey()) == before
    await sender.send(tick)
    assert 5000 + 20_000 < before - await connection.balance(owner.payer.pubkey()) <= fee


@pytest.mark.parametrize(
    ("answer", "price"),
    [
        (recent(9, 0, 1, 2, 3, 4, 5, 6), 6),
        (recent(10**18), 50_000 * 10**6 // 220_000),
        (recent(-5), 0),
        (recent(), 0),
        (result("much"), 0),
        (refusal(-32601, "Method not found"), 0),
    ],
)
async def test_the_price_follows_recent_fees_up_to_the_cap(relay, owner, tick, answer, price):
    relay.tamper["getRecentPrioritizationFees"] = [answer]
    sender = Sender(relay.connection, owner.payer)
    await sender.send(tick)
    await sender.send(tick)
    assert {budget_of(sent)[1] for sent in relay.sent} == {price}
    assert (relay.calls["getRecentPrioritizationFees"], relay.calls["getLatestBlockhash"]) == (1, 1)


async def test_limits_that_cannot_be_met_name_their_flag(owner, connection, tick):
    with pytest.raises(UserError, match=r"220000 .* 50000.*--max-priority-fee"):
        await Sender(connection, owner.payer, Fees(price=10**6)).send(tick)
    with pytest.raises(ProgramError, match="--compute-unit-limit"):
        await Sender(connection, owner.payer, Fees(units=500)).send(tick)


async def test_the_largest_witness_fits_with_a_price(owner, connection, run):
    metadata = WitnessMetadata(1, 1, 1, 1, 1, (("e" * 32, 1),) * 8, (1,) * 16)
    witness = run.witness(
        owner.payer.pubkey(), Witness(WitnessProof(0, 0, 1), Bloom(), Bloom(), bytes(32)), metadata
    )
    assert len(witness.data) == 830
    # The program sees it, so it was small enough to send.
    with pytest.raises(ProgramError, match=r"^witness"):
        await Sender(connection, owner.payer, Fees(price=1)).send([witness])
