"""The client's calls about who may join."""

from collections.abc import Sequence

from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.programs import grants
from chain_client.chain.programs.authorizer import Authorization, NotAuthorized, read_authorization
from chain_client.chain.programs.coordinator.list_runs import joinable_runs, require_joinable
from chain_client.client.session import ClientBase, Key, optional_key, to_key


class AccessMethods(ClientBase):
    """An `authorizer` is the key that made the wallet its delegate, if one did."""

    async def list_runs(
        self, *, authorizer: Key | None = None, join_authority: Key | None = None
    ) -> list[str]:
        """The ids of the active runs that this wallet may join, with those waiting for members first."""
        keys = optional_key(authorizer), optional_key(join_authority)
        return [run.run_id for run, _ in await joinable_runs(self._connection, self.address, *keys)]

    async def can_join(
        self, run_id: str, wallet: Key | None = None, *, authorizer: Key | None = None
    ) -> bool:
        """Whether the run has room, and the wallet is authorized and not already training there."""
        run, user = await self._run(run_id), self._address_of(wallet)
        try:
            await require_joinable(run, (await run.read()).state, user, optional_key(authorizer))
        except NotAuthorized:
            return False
        return True

    async def read_authorization(self, join_authority: Key, grantee: Key) -> Authorization | None:
        return await read_authorization(self._connection, to_key(join_authority), to_key(grantee))

    async def authorize(self, grantee: Key) -> Signature | None:
        """Let `grantee` join every run whose join authority is this wallet. None if it already could."""
        return await grants.authorize(self._sender, to_key(grantee))

    async def deauthorize(self, grantee: Key) -> Signature | None:
        """Deactivate `grantee`'s authorization, for its delegates too. None if it was inactive already."""
        return await grants.withdraw(self._sender, to_key(grantee))

    async def delegate(
        self, join_authority: Key, wallets: Sequence[Key], *, clear: bool = False
    ) -> list[Pubkey]:
        """Extend this wallet's authorization, and return all its delegates. Safe to repeat."""
        added = [to_key(wallet) for wallet in wallets]
        return (await grants.delegate(self._sender, to_key(join_authority), added, clear))[0]
