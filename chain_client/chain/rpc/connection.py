"""A connection to a Solana cluster."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from solders.hash import Hash
from solders.pubkey import Pubkey

from chain_client.chain.errors import RpcRejected, RpcUnavailable
from chain_client.chain.programs.ids import Programs
from chain_client.chain.rpc.accounts import COMPRESSED, PLAIN, AccountAtSlot, decode_accounts
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.rpc.failover import Routes
from chain_client.idl.program import Program

MAINNET = "mainnet-beta"
LOCAL_NETWORK = "a local network"
_CLUSTERS_BY_GENESIS = {
    "5eykt4UsFv8P8NJdTREpY1vzqKqZKvdpKuc147dw2N9d": MAINNET,
    "EtWTRABZaYq6iMfeYKouRu166VU2xqa1wcaWoxPkrZBG": "devnet",
    "4uhcVJyU9pJkvQyS88uRDiswHXSCkY3zQawwpjk2NsNY": "testnet",
}
_ACCOUNTS_A_REQUEST = 50  # so that as many runs fit in one reply, even uncompressed


class Connection:
    """`rpc` is solana-py's client at `confirmed` commitment. Its every failure is an `RpcUnavailable`.

    Its replies keep blockhashes, listed signatures, transactions and token amounts as unchecked text, and
    solders panics when it reads a bad one. Ask for those with `call` and a parser.

    The fallbacks stand in, in their order, for as long as the endpoints before them fail.
    """

    def __init__(self, endpoint: Endpoint, *fallbacks: Endpoint, programs: Programs | None = None) -> None:
        # solana-py and httpx are slow to import, and offline commands need neither.
        from chain_client.chain.rpc.failover import Client, Transport

        endpoints = list(dict.fromkeys((endpoint, *fallbacks)))
        self.is_loopback = all(each.is_loopback for each in endpoints)
        self.programs = programs or Programs()
        self.routes = Routes(endpoints)
        self._transport = Transport(self.routes)
        self._rents: dict[int, int] = {}
        self.rpc = Client(self._transport)

    async def __aenter__(self) -> Self:
        try:
            await self._transport.require_one_cluster()
        except BaseException:
            await self._transport.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.close()

    @property
    def endpoint(self) -> Endpoint:
        """The one in use."""
        return self.routes.current.endpoint

    def require_slot(self, slot: int) -> None:
        """From now on, ask again when a node answers from before `slot`."""
        self._transport.floor = max(self._transport.floor, slot)

    async def call(self, method: str, *params: Any, parse: Callable[[Any], Any] | None = None) -> Any:
        """A method's result as plain JSON, which may have any shape, or as `parse` reads it.

        A result that `parse` fails on counts as a failure of the endpoint.
        """
        return await self._transport.request({"method": method, "params": params}, parse)

    async def read(self, address: Pubkey, *, compressed: bool = False) -> AccountAtSlot:
        return (await self._read("getAccountInfo", str(address), 1, compressed))[0]

    async def read_part(self, address: Pubkey, offset: int, length: int) -> AccountAtSlot:
        part = {"offset": offset, "length": length}
        return (await self._read("getAccountInfo", str(address), 1, False, dataSlice=part))[0]

    async def read_many(
        self, addresses: Sequence[Pubkey], *, compressed: bool = False
    ) -> list[AccountAtSlot]:
        readings = []
        for start in range(0, len(addresses), _ACCOUNTS_A_REQUEST):
            some = [str(address) for address in addresses[start : start + _ACCOUNTS_A_REQUEST]]
            readings += await self._read("getMultipleAccounts", some, len(some), compressed)
        return readings

    async def balance(self, address: Pubkey) -> int:
        """In lamports."""
        return (await self.rpc.get_balance(address)).value

    async def rent(self, size: int) -> int:
        """The lamports that an account of `size` bytes must hold."""
        if size not in self._rents:
            self._rents[size] = (await self.rpc.get_minimum_balance_for_rent_exemption(size)).value
        return self._rents[size]

    async def genesis_hash(self) -> Hash:
        return (await self.rpc.get_genesis_hash()).value

    async def cluster_name(self) -> str:
        """Told by the genesis hash, because a loopback address can be a tunnel to a public cluster."""
        private = LOCAL_NETWORK if self.is_loopback else "a private cluster"
        return _CLUSTERS_BY_GENESIS.get(str(await self.genesis_hash()), private)

    async def is_local_network(self) -> bool:
        return self.is_loopback and await self.cluster_name() == LOCAL_NETWORK

    async def mining_pool_program(self) -> Program:
        """It has another address on mainnet."""
        return self.programs.mining_pool(await self.cluster_name() == MAINNET)

    async def _read(
        self, method: str, keys: Any, count: int, compressed: bool, **more: Any
    ) -> list[AccountAtSlot]:
        async def ask(encoding: str) -> list[AccountAtSlot]:
            options = {"encoding": encoding, "commitment": "confirmed", **more}
            if len(readings := decode_accounts(await self.call(method, keys, options))) != count:
                raise ValueError("not the accounts that were asked for")
            return readings

        if trying := compressed and self.routes.current.compresses:
            with suppress(RpcRejected, ValueError):
                return await ask(COMPRESSED)
        try:
            readings = await ask(PLAIN)
        except ValueError as error:
            failure = RpcUnavailable(f"the RPC at {self.endpoint} sent a reply that is {error}; check --rpc")
            self.routes.failed(self.routes.current, failure)
            raise failure from None
        if trying:
            self.routes.current.compresses = False
        return readings
