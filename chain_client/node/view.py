"""The run as the node last saw it."""

from chain_client.concurrency import Signal
from chain_client.protocol.state import InstanceState


class View:
    def __init__(self, state: InstanceState) -> None:
        self.changed = Signal()
        self.update(state)

    def update(self, state: InstanceState) -> None:
        self.state = state
        # Peer keys by wallet, in roster order.
        self.roster = {client.id.signer: client.id.p2p_identity for client in state.clients_state.clients}
        self.changed.notify()
