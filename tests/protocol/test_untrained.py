from chain_client.protocol.assignment import assign
from chain_client.protocol.bloom import Bloom
from chain_client.protocol.state import Witness, WitnessProof
from chain_client.protocol.untrained import untrained_batches
from chain_client.protocol.witness import participant_key, stamped
from tests.protocol.states import dropped, next_round, wallet, warmup, witnessed


def vouching(state, *lists):
    filters = [
        Bloom.of([participant_key(wallet(number)) for number in numbers], tuple(range(8)))
        for numbers in lists
    ]
    return witnessed(state, *(Witness(WitnessProof(0, 0, 1), each, Bloom(), bytes(32)) for each in filters))


def test_a_batch_without_a_quorum_is_listed_once_its_witnesses_are_final():
    state = next_round(warmup(3, witness_nodes=0))
    batch = assign(state.coordinator, state.coordinator.epoch_state.current_round)[1]
    state = vouching(next_round(state), (0, 1, 2), (0, 2), (0,))
    assert untrained_batches(state) == []

    # Its owner has left the list since, which shifts the others.
    state = next_round(dropped(state, 1))
    assert [(b.step, b.samples, b.owner) for b in untrained_batches(state)] == [(1, batch, wallet(1))]
    state = next_round(vouching(state, (0, 1, 2), (0, 1, 2)))
    assert [b.step for b in untrained_batches(state)] == [1]
    assert untrained_batches(next_round(vouching(state, (0, 2), (0, 2)))) == []


def test_a_witness_made_for_another_round_vouches_for_nobody():
    def untrained(stamp):
        state = next_round(next_round(warmup(1, witness_nodes=1)))
        vouches = Bloom.of([participant_key(wallet(0))], tuple(range(8)))
        witness = Witness(
            WitnessProof(0, 0, 1), vouches, Bloom.of([], stamped(tuple(range(8)), stamp)), bytes(32)
        )
        return len(untrained_batches(next_round(witnessed(state, witness))))

    assert (untrained(2), untrained(1)) == (0, 1)
