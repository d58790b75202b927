"""A connection to a Solana cluster."""

from dataclasses import dataclass
from typing import Any, Self

from solders.account import Account
from solders.hash import Hash
from solders.pubkey import Pubkey

from chain_client.chain.endpoint import Endpoint
from chain_client.chain.programs import Programs
from idl.program import Program

MAINNET = "mainnet-beta"
_CLUSTERS_BY_GENESIS = {
    "5eykt4UsFv8P8NJdTREpY1vzqKqZKvdpKuc147dw2N9d": MAINNET,
    "EtWTRABZaYq6iMfeYKouRu166VU2xqa1wcaWoxPkrZBG": "devnet",
    "4uhcVJyU9pJkvQyS88uRDiswHXSCkY3zQawwpjk2NsNY": "testnet",
}


@dataclass(frozen=True)
class Reading:
    """An account as it was at a slot. It is None if it did not exist."""

    slot: int
    account: Account | None


class Connection:
    """`rpc` is solana-py's client at `confirmed` commitment. Its every failure is an `RpcUnavailable`."""

    def __init__(self, endpoint: Endpoint, *, programs: Programs | None = None) -> None:
        # solana-py and httpx are slow to import, and offline commands need neither.
        from chain_client.chain.transport import Client

        self.endpoint = endpoint
        self.is_loopback = endpoint.is_loopback
        self.programs = programs or Programs()
        self.rpc = Client(endpoint)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.rpc.close()

    async def call(self, method: str, *params: Any) -> Any:
        """A method's result as plain JSON, which may have any shape."""
        return await self.rpc.call(method, params)

    async def mining_pool_program(self) -> Program:
        """It has another address on mainnet."""
        return self.programs.mining_pool(await self.cluster_name() == MAINNET)

    async def read(self, address: Pubkey) -> Reading:
        reply = await self.rpc.get_account_info(address)
        return Reading(reply.context.slot, reply.value)

    async def balance(self, address: Pubkey) -> int:
        """In lamports."""
        return (await self.rpc.get_balance(address)).value

    async def rent(self, size: int) -> int:
        """The lamports that an account of `size` bytes must hold."""
        return (await self.rpc.get_minimum_balance_for_rent_exemption(size)).value

    async def genesis_hash(self) -> Hash:
        return (await self.rpc.get_genesis_hash()).value

    async def cluster_name(self) -> str:
        """Told by the genesis hash, because a loopback address can be a tunnel to a public cluster."""
        private = "a local network" if self.endpoint.is_loopback else "a private cluster"
        return _CLUSTERS_BY_GENESIS.get(str(await self.genesis_hash()), private)
