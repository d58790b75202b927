"""The authorizer program: who may join the runs of a join authority."""

from collections.abc import Sequence
from dataclasses import dataclass

from solders.account import Account
from solders.instruction import Instruction
from solders.pubkey import Pubkey

from chain_client.chain.program_ids import decode_owned
from chain_client.chain.rpc.connection import Connection
from chain_client.errors import UserError
from chain_client.idl.program import Program, load

PROGRAM = load("authorizer")
JOIN_SCOPE = b"CoordinatorJoinRun"
JOIN_AUTHORIZATION_SIZE = 90 + len(JOIN_SCOPE)
EVERYONE = Pubkey.default()


class NotAuthorized(UserError):
    """No active authorization covers the wallet."""


@dataclass(frozen=True)
class Authorization:
    bump: int
    grantor: Pubkey
    grantee: Pubkey
    scope: bytes
    active: bool
    delegates: tuple[Pubkey, ...]
    grantor_update_unix_timestamp: int

    def covers(self, user: Pubkey) -> bool:
        """Whether it names the user, active or not."""
        return self.grantee in (EVERYONE, user) or user in self.delegates


def authorization_address(
    grantor: Pubkey, grantee: Pubkey, scope: bytes = JOIN_SCOPE, *, program: Program = PROGRAM
) -> Pubkey:
    seeds = [b"Authorization", bytes(grantor), bytes(grantee), scope]
    return Pubkey.find_program_address(seeds, program.address)[0]


def decode_authorization(account: Account | None, program: Program = PROGRAM) -> Authorization | None:
    if (fields := decode_owned(program, "Authorization", account)) is None:
        return None
    return Authorization(**{**fields, "delegates": tuple(fields["delegates"])})


def create(
    payer: Pubkey, grantor: Pubkey, grantee: Pubkey, scope: bytes = JOIN_SCOPE, *, program: Program = PROGRAM
) -> Instruction:
    """The new authorization is inactive."""
    address = authorization_address(grantor, grantee, scope, program=program)
    accounts = {"payer": payer, "grantor": grantor, "authorization": address}
    return program.instruction("authorization_create", accounts, params={"grantee": grantee, "scope": scope})


def set_active(
    grantor: Pubkey, authorization: Pubkey, active: bool, *, program: Program = PROGRAM
) -> Instruction:
    accounts = {"grantor": grantor, "authorization": authorization}
    return program.instruction("authorization_grantor_update", accounts, params={"active": active})


def delegate(
    payer: Pubkey,
    grantee: Pubkey,
    authorization: Pubkey,
    added: Sequence[Pubkey],
    clear: bool = False,
    *,
    program: Program = PROGRAM,
) -> Instruction:
    accounts = {"payer": payer, "grantee": grantee, "authorization": authorization}
    params = {"delegates_clear": clear, "delegates_added": added}
    return program.instruction("authorization_grantee_update", accounts, params=params)


async def read_authorization(
    connection: Connection, grantor: Pubkey, grantee: Pubkey
) -> Authorization | None:
    program = connection.programs.authorizer
    address = authorization_address(grantor, grantee, program=program)
    return decode_authorization((await connection.read(address)).account, program)


async def require_authorization(connection: Connection, grantor: Pubkey, grantee: Pubkey) -> Authorization:
    if found := await read_authorization(connection, grantor, grantee):
        return found
    raise NotAuthorized(
        f"{grantor} has never authorized {'everyone' if grantee == EVERYONE else grantee}; check both keys, "
        f"or have its holder run `chain-client join-authorization-create --authorizer {grantee}`"
    )


async def find_authorization(
    connection: Connection, join_authority: Pubkey, user: Pubkey, grantee: Pubkey | None = None
) -> Pubkey:
    """The address of an authorization that covers `user`: the open one, its own, or else `grantee`'s."""
    problem = ""
    for candidate in dict.fromkeys([EVERYONE, user, grantee or user]):
        found = await read_authorization(connection, join_authority, candidate)
        if found and found.active and found.covers(user):
            return authorization_address(join_authority, candidate, program=connection.programs.authorizer)
        if found and found.covers(user) and candidate != EVERYONE:
            problem = f" (the authorization of {candidate} is switched off)"
        elif candidate not in (EVERYONE, user):
            problem = f" ({candidate} has {'not made it a delegate' if found else 'no authorization'})"
    raise NotAuthorized(
        f"the wallet {user} may not join this run{problem}; ask the holder of {join_authority} to run "
        f"`chain-client join-authorization-create --authorizer {user}`, "
        "or pass --authorizer KEY if the wallet is a delegate of KEY"
    )
