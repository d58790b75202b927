"""Granting, withdrawing and delegating the right to join."""

from collections.abc import Sequence

from solders.instruction import Instruction
from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.errors import OutcomeUnknown
from chain_client.chain.funds import require_funds
from chain_client.chain.programs import authorizer
from chain_client.chain.tx.sender import Sender
from chain_client.errors import UserError

_DELEGATES_PER_TRANSACTION = 28


async def authorize(sender: Sender, grantee: Pubkey) -> Signature | None:
    """Let `grantee` join every run whose join authority is the payer. None if it already could."""
    instructions, rent = await prepare_grant(sender, grantee)
    if not instructions:
        return None
    cost = rent + await sender.fee(instructions)
    await require_funds(sender.connection, sender.payer.pubkey(), cost, "the authorization")
    return await sender.send(instructions)


async def prepare_grant(sender: Sender, grantee: Pubkey) -> tuple[list[Instruction], int]:
    """The instructions that are still needed to authorize `grantee`, and the rent that they cost."""
    grantor, program = sender.payer.pubkey(), sender.connection.programs.authorizer
    address = authorizer.authorization_address(grantor, grantee, program=program)
    activate = authorizer.set_active(grantor, address, True, program=program)
    if existing := await authorizer.read_authorization(sender.connection, grantor, grantee):
        return [] if existing.active else [activate], 0
    rent = await sender.connection.rent(authorizer.JOIN_AUTHORIZATION_SIZE)
    return [authorizer.create(grantor, grantor, grantee, program=program), activate], rent


async def withdraw(sender: Sender, grantee: Pubkey) -> Signature | None:
    """Deactivate the authorization, which keeps its delegates. None if it was inactive already."""
    grantor, program = sender.payer.pubkey(), sender.connection.programs.authorizer
    if not (await authorizer.require_authorization(sender.connection, grantor, grantee)).active:
        return None
    address = authorizer.authorization_address(grantor, grantee, program=program)
    return await sender.send([authorizer.set_active(grantor, address, False, program=program)])


async def delegate(
    sender: Sender, grantor: Pubkey, added: Sequence[Pubkey], clear: bool = False
) -> tuple[list[Pubkey], list[Signature]]:
    """Returns the delegates that the payer then has. A key is never listed twice, so it is safe to repeat."""
    connection, grantee = sender.connection, sender.payer.pubkey()
    before = (await authorizer.require_authorization(connection, grantor, grantee)).delegates
    kept = () if clear else before
    new = [key for key in dict.fromkeys(added) if key not in kept]
    if (after := [*kept, *new]) == list(before):
        return after, []

    program = connection.programs.authorizer
    address = authorizer.authorization_address(grantor, grantee, program=program)
    steps = {}
    for start in range(0, max(len(new), 1), _DELEGATES_PER_TRANSACTION):
        keys, clears = new[start : start + _DELEGATES_PER_TRANSACTION], clear and not start
        steps[start] = authorizer.delegate(grantee, grantee, address, keys, clears, program=program)
    sizes = (authorizer.JOIN_AUTHORIZATION_SIZE + 32 * len(keys) for keys in (before, after))
    held, needed = [await connection.rent(size) for size in sizes]
    cost = max(needed - held, 0) + len(steps) * await sender.fee([steps[0]])
    await require_funds(connection, grantee, cost, f"listing {len(after)} delegates")

    signatures: list[Signature] = []
    for start, step in steps.items():
        try:
            signatures.append(await sender.send([step]))
        except UserError as error:
            if not start or isinstance(error, OutcomeUnknown):
                raise
            raise UserError(
                f"{start} of {len(new)} delegates were added, and then {error}. Repeat the command to finish"
            ) from error
    return after, signatures
