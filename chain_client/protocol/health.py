"""Whom to report to the chain as gone."""

from collections.abc import Mapping

from chain_client.protocol.committee import quorum
from chain_client.protocol.duties import SendHealthCheck
from chain_client.protocol.round import RoundState
from chain_client.protocol.state import ClientState, Coordinator
from chain_client.protocol.witness import health_score


def next_health_check(
    coordinator: Coordinator, rounds: Mapping[int, RoundState], me: bytes
) -> SendHealthCheck | None:
    """The last round's witnesses accuse, one client at a time, those whose result they did not get.

    The chain would also drop a client that had no batch, or was late once. We spare both.
    """
    height = coordinator.epoch_state.current_round.height
    before = rounds.get(height - 1)
    if before is None or not before.elected:
        return None

    def missed(signer: bytes, round_height: int) -> bool:
        ledger, following = rounds.get(round_height), rounds.get(round_height + 1)
        if not ledger or not following or signer not in ledger.batches or ledger.verdicts.get(signer):
            return False
        filters = [witness.participant_bloom for witness in following.witnesses]
        return health_score(filters, signer) < quorum(coordinator.config.witness_nodes, len(filters))

    for index, client in enumerate(coordinator.epoch_state.clients):
        signer = client.id.signer
        if signer == me or client.state is not ClientState.Healthy or not missed(signer, height - 2):
            continue
        is_back = signer in before.candidates or signer in rounds[height].candidates
        if not is_back or missed(signer, height - 3):
            # The chain wants today's index, shuffled with the previous round's seed.
            return SendHealthCheck(height, client.id, index, before.selection.committee_position(index))
    return None
