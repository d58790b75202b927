"""What a run's owner does. Each flow checks all that it can before it spends anything."""

from dataclasses import dataclass

from solders.instruction import Instruction
from solders.keypair import Keypair
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.system_program import CreateAccountParams, create_account

from chain_client.chain import authorizer
from chain_client.chain.coordinator import INSTANCE_SIZE, PROGRAM, Run, check_text, instance_address
from chain_client.chain.errors import ProgramError
from chain_client.chain.funds import SIGNATURE_FEE, require_funds
from chain_client.chain.sender import Sender
from chain_client.errors import UserError
from chain_client.protocol.layout import ACCOUNT_SIZE
from chain_client.protocol.model import Model
from chain_client.protocol.state import CoordinatorConfig, RunState
from chain_client.protocol.version import CLIENT_VERSION

CLIENT_VERSION_BYTES = 96


@dataclass(frozen=True)
class CreatedRun:
    run: Run
    rent: int  # lamports locked in the run's two accounts
    signatures: tuple[Signature, ...]


async def create_run(
    sender: Sender,
    run_id: str,
    config: CoordinatorConfig | None = None,
    model: Model | None = None,
    *,
    open_to_all: bool = False,
    start: bool = False,
    client_version: str = CLIENT_VERSION,
    join_authority: Pubkey | None = None,
) -> CreatedRun:
    """Create a run that the sender's payer owns, and configure, open and start it as asked."""
    connection, owner, account = sender.connection, sender.payer.pubkey(), Keypair()
    run = Run(connection, run_id, instance_address(run_id), account.pubkey(), owner, join_authority or owner)
    check_text("the client version", client_version, CLIENT_VERSION_BYTES)
    if open_to_all and run.join_authority != owner:
        raise UserError(
            "only the join authority can open a run; drop --open, and have it run "
            f"`chain-client join-authorization-create --authorizer {authorizer.EVERYONE}`"
        )
    if start:
        if config is None or model is None:
            raise UserError("a run cannot start without a run file; add --config-path, or drop --start")
        _require_steps_left(1, config)
    instance = (await connection.read(run.instance_address)).account
    if instance and instance.owner == PROGRAM.address:
        raise _taken(run)

    opening, opening_rent = await _authorizing(sender, authorizer.EVERYONE) if open_to_all else ([], 0)
    account_rent = await connection.rent(ACCOUNT_SIZE)
    rent = account_rent + await connection.rent(INSTANCE_SIZE)
    await require_funds(connection, owner, rent + opening_rent + 3 * SIGNATURE_FEE, "creating the run")

    # Whoever initialises an allocated account owns it, so the two steps share a transaction.
    allocation = CreateAccountParams(
        from_pubkey=owner,
        to_pubkey=run.account_address,
        lamports=account_rent,
        space=ACCOUNT_SIZE,
        owner=PROGRAM.address,
    )
    creation = [create_account(allocation), run.init(owner, client_version), *opening]
    setup = [run.update(config=config, model=model)] if config or model else []
    setup += [run.set_paused(False)] if start else []
    try:
        signatures = [await sender.send(creation, [account])]
    except ProgramError as error:
        if error.name == "AccountAlreadyInUse" and not opening:
            raise _taken(run) from None
        raise
    try:
        signatures += [await sender.send(setup)] if setup else []
    except UserError as error:
        raise UserError(
            f"run {run_id!r} was created, but not configured: {error}. "
            "Finish with `chain-client update-config` and `chain-client set-paused --resume`"
        ) from error
    return CreatedRun(run, rent, tuple(signatures))


async def authorize(sender: Sender, grantee: Pubkey) -> Signature | None:
    """Let `grantee` join every run whose join authority is the payer. None if it already could."""
    instructions, rent = await _authorizing(sender, grantee)
    if not instructions:
        return None
    await require_funds(sender.connection, sender.payer.pubkey(), rent + SIGNATURE_FEE, "the authorization")
    return await sender.send(instructions)


async def set_paused(sender: Sender, run: Run, paused: bool) -> Signature:
    require_owner(run, sender.payer.pubkey())
    coordinator = (await run.read()).state.coordinator
    state = coordinator.run_state
    if state is RunState.Finished:
        raise UserError(f"run {run.run_id!r} has finished; create a new run to train further")
    if paused and state.halted:
        raise UserError(
            f"run {run.run_id!r} is {state}, so there is nothing to pause; start it with --resume"
        )
    if not paused:
        if not state.halted:
            remedy = (
                "wait until the pause that was asked for" if coordinator.pending_pause else "it is running"
            )
            raise UserError(f"run {run.run_id!r} is in {state}, and only a paused run resumes; {remedy}")
        if not coordinator.config.total_steps or not coordinator.llm.max_seq_len:
            raise UserError(
                f"run {run.run_id!r} is not configured; run `chain-client update-config --config-path FILE`"
            )
        _require_steps_left(coordinator.progress.step if state is RunState.Paused else 1, coordinator.config)
    return await sender.send([run.set_paused(paused)])


def require_owner(run: Run, wallet: Pubkey) -> None:
    if wallet == run.main_authority:
        return
    if not run.main_authority.is_on_curve():
        raise UserError(
            f"run {run.run_id!r} is owned through a program, such as the treasurer, which this client "
            "cannot yet go through; use Psyche's run-manager"
        )
    raise UserError(
        f"run {run.run_id!r} is owned by {run.main_authority}, not by {wallet}; name that wallet with -w"
    )


async def _authorizing(sender: Sender, grantee: Pubkey) -> tuple[list[Instruction], int]:
    """The instructions that are still needed to admit `grantee`, and the rent that they cost."""
    grantor = sender.payer.pubkey()
    activate = authorizer.set_active(grantor, authorizer.authorization_address(grantor, grantee), True)
    if existing := await authorizer.read_authorization(sender.connection, grantor, grantee):
        return [] if existing.active else [activate], 0
    rent = await sender.connection.rent(authorizer.JOIN_AUTHORIZATION_SIZE)
    return [authorizer.create(grantor, grantor, grantee), activate], rent


def _require_steps_left(step: int, config: CoordinatorConfig) -> None:
    if step >= config.total_steps:
        raise UserError(
            f"the run would start at step {step} and end at once; raise config.total_steps above it"
        )


def _taken(run: Run) -> UserError:
    return UserError(f"the run id {run.run_id!r} is taken at {run.connection.endpoint}; choose another")
