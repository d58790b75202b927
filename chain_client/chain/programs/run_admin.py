"""What a run's owner does. Each flow checks all that it can before it spends anything."""

from dataclasses import dataclass, replace

from solders.instruction import Instruction
from solders.keypair import Keypair
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.system_program import CreateAccountParams, create_account
from spl.token.constants import ACCOUNT_LEN

from chain_client.chain.amounts import Amount, parse_amount
from chain_client.chain.errors import OutcomeUnknown, ProgramError
from chain_client.chain.funds import format_sol, require_funds
from chain_client.chain.programs.authorizer import EVERYONE, Grant
from chain_client.chain.programs.coordinator.run import INSTANCE_SIZE, Run, check_text, instance_address
from chain_client.chain.programs.prepared_tx import PreparedTx
from chain_client.chain.programs.token import read_mint
from chain_client.chain.programs.treasurer import RUN_SIZE, Treasury, default_index, treasury_address
from chain_client.chain.tx.sender import Sender
from chain_client.errors import UserError
from chain_client.protocol.assignment import data_index_for_step
from chain_client.protocol.layout import ACCOUNT_SIZE
from chain_client.protocol.model import DummyCheckpoint, HubCheckpoint, Model, P2PCheckpoint
from chain_client.protocol.state import (
    Coordinator,
    CoordinatorConfig,
    CoordinatorProgress,
    InstanceState,
    RunMetadata,
    RunState,
)
from chain_client.protocol.version import CLIENT_VERSION

_VERSION_BYTES = 96
_NAME_BYTES = 64
_DESCRIPTION_BYTES = 280

# The owner's instructions go through the treasurer, if the run has one.
OwnerInstructions = Run | Treasury


@dataclass(frozen=True)
class CreatedRun:
    run: Run
    rent: int  # lamports locked in the run's accounts
    signatures: tuple[Signature, ...]
    treasury: Treasury | None


@dataclass(frozen=True)
class Changes:
    """None leaves a value as it is."""

    config: CoordinatorConfig | None = None
    model: Model | None = None
    switch_to_hub: bool = False
    restart_from_step: int | None = None
    client_version: str | None = None
    name: str | None = None
    description: str | None = None
    num_parameters: int | None = None
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        check_text("the client version", self.client_version or "", _VERSION_BYTES)
        check_text("the name", self.name or "", _NAME_BYTES)
        check_text("the description", self.description or "", _DESCRIPTION_BYTES)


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
    mint: Pubkey | None = None,
    treasurer_index: int | None = None,
) -> CreatedRun:
    """Create a run that the sender's payer owns, and configure, open and start it as asked.

    With a `mint`, the run goes through the treasurer and pays its points in that token.
    """
    connection, owner, account = sender.connection, sender.payer.pubkey(), Keypair()
    address = instance_address(run_id, connection.programs.coordinator)
    run = Run(connection, run_id, address, account.pubkey(), owner, join_authority or owner)
    check_text("the client version", client_version, _VERSION_BYTES)
    if open_to_all and run.join_authority != owner:
        raise UserError(
            "only the join authority can open a run; drop --open, and have it run "
            f"`chain-client join-authorization-create --authorizer {EVERYONE}`"
        )
    if treasurer_index is not None and mint is None:
        raise UserError("--treasurer-index is of no use alone; give --treasurer-collateral-mint, or neither")
    if start:
        if config is None or model is None:
            raise UserError("a run cannot start without a run file; add --config-path, or drop --start")
        _require_steps_left(1, config)
    instance = (await connection.read(run.instance_address)).account
    if instance and instance.owner == run.program.address:
        raise _taken(run)
    treasury = None if mint is None else await _new_treasury(run, mint, treasurer_index)
    builder = treasury or run

    opening, opening_rent = await Grant(connection, owner, EVERYONE).activation() if open_to_all else ([], 0)
    account_rent = await connection.rent(ACCOUNT_SIZE)
    sizes = (INSTANCE_SIZE, RUN_SIZE, ACCOUNT_LEN) if treasury else (INSTANCE_SIZE,)
    rent = account_rent + sum([await connection.rent(size) for size in sizes])

    # Whoever initialises an allocated account owns it, so the two steps share a transaction.
    allocation = CreateAccountParams(
        from_pubkey=owner,
        to_pubkey=run.account_address,
        lamports=account_rent,
        space=ACCOUNT_SIZE,
        owner=run.program.address,
    )
    creation = [create_account(allocation), builder.init(owner, client_version), *opening]
    setup = [builder.update(config=config, model=model)] if config or model else []
    setup += [builder.set_paused(False)] if start else []
    fees = sum([await sender.fee(instructions) for instructions in (creation, setup) if instructions])
    await require_funds(connection, owner, rent + opening_rent + fees, "creating the run")
    try:
        signatures = [await sender.send(creation, [account])]
    except ProgramError as error:
        if error.name == "AccountAlreadyInUse" and not opening and not treasury:
            raise _taken(run) from None
        raise
    try:
        signatures += [await sender.send(setup)] if setup else []
    except OutcomeUnknown:
        raise
    except UserError as error:
        raise UserError(
            f"run {run_id!r} was created, but configuring it failed: {error}. "
            "Finish with `chain-client update-config` and `chain-client set-paused --resume`"
        ) from error
    return CreatedRun(treasury.run if treasury else run, rent, tuple(signatures), treasury)


def plan_update(
    builder: OwnerInstructions, state: InstanceState, changes: Changes
) -> dict[str, list[Instruction]]:
    """The transactions to send, in order, by what each changes. Raises if the chain would refuse one."""
    coordinator = state.coordinator
    model = _on_hub(changes.model or coordinator.model) if changes.switch_to_hub else changes.model
    progress = _restarted(coordinator, changes)
    metadata = _metadata(state.metadata, changes)

    settings = []
    if changes.config or model or progress:
        settings.append(builder.update(config=changes.config, model=model, progress=progress))
    if coordinator.run_state is RunState.Finished and (settings or metadata):
        raise UserError(
            f"run {coordinator.run_id!r} has finished and can no longer be changed; create a new run"
        )
    if changes.client_version not in (None, state.client_version):
        settings.append(builder.update_client_version(changes.client_version or ""))
    if settings and not coordinator.run_state.halted:
        raise UserError(
            f"run {coordinator.run_id!r} is in {coordinator.run_state}, when only its metadata can change; "
            "run `chain-client set-paused` and wait until it is Paused"
        )
    # Together they can exceed a transaction's size.
    transactions = {
        "settings": settings,
        "metadata": [builder.update(metadata=metadata)] if metadata else [],
    }
    if not any(transactions.values()):
        raise UserError("this would change nothing; give --config-path, or another option with a new value")
    return {part: instructions for part, instructions in transactions.items() if instructions}


async def set_paused(sender: Sender, run: Run, paused: bool, treasurer_index: int | None = None) -> Signature:
    builder = await owner_instructions(run, sender.payer.pubkey(), treasurer_index)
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
            fix = "wait until the pause that was asked for" if coordinator.pending_pause else "it is running"
            raise UserError(f"run {run.run_id!r} is in {state}, and only a paused run resumes; {fix}")
        if not coordinator.config.total_steps or not coordinator.llm.max_seq_len:
            raise UserError(
                f"run {run.run_id!r} is not configured; run `chain-client update-config --config-path FILE`"
            )
        _require_steps_left(coordinator.progress.step if state is RunState.Paused else 1, coordinator.config)
    return await sender.send([builder.set_paused(paused)])


async def set_rates(
    sender: Sender,
    run: Run,
    earning: Amount | None,
    slashing: Amount | None,
    treasurer_index: int | None = None,
) -> Signature:
    """For the epochs that have yet to begin. In whole tokens, or in points if the run has no treasurer."""
    builder = await owner_instructions(run, sender.payer.pubkey(), treasurer_index)

    def points(amount: Amount | None) -> int | None:
        if amount is None:
            return None
        if isinstance(builder, Treasury):
            return builder.mint.units(amount, allow_zero=True)
        return parse_amount(amount, 0, allow_zero=True)

    return await sender.send([builder.set_future_epoch_rates(points(earning), points(slashing))])


async def prepare_close(run: Run, wallet: Pubkey) -> PreparedTx:
    if isinstance(await owner_instructions(run, wallet), Treasury):
        raise UserError(
            f"run {run.run_id!r} belongs to the treasurer, which cannot close a run, so its rent is locked "
            "for good; stop it with `chain-client set-paused`"
        )
    if not (state := (await run.read()).state.coordinator.run_state).halted:
        raise UserError(
            f"run {run.run_id!r} is in {state}; run `chain-client set-paused`, and wait until it is Paused"
        )
    rent = sum([await run.connection.balance(key) for key in (run.instance_address, run.account_address)])
    action = f"delete run {run.run_id!r}, and return {format_sol(rent)} of rent to the wallet"
    return PreparedTx(action, [run.free(wallet)], facts={"run_id": run.run_id, "returned_lamports": rent})


async def owner_instructions(
    run: Run, wallet: Pubkey, treasurer_index: int | None = None
) -> OwnerInstructions:
    """Raises unless `wallet` is the run's owner."""
    builder = await Treasury.find(run, treasurer_index) or run
    if wallet == builder.main_authority:
        return builder
    fix = "name that wallet with -w"
    if not builder.main_authority.is_on_curve():
        fix = "that is a program's account, so use that program's tools, or check --treasurer-program-id"
    raise UserError(f"run {run.run_id!r} is owned by {builder.main_authority}, not by {wallet}; {fix}")


async def _new_treasury(run: Run, mint: Pubkey, index: int | None) -> Treasury:
    """The treasury takes the owner's place as the run's main authority."""
    connection, program = run.connection, run.connection.programs.treasurer
    index = default_index(run.run_id) if index is None else index
    owned = replace(run, main_authority=treasury_address(program, index))
    treasury = Treasury(owned, index, run.main_authority, await read_mint(connection, mint))
    account = (await connection.read(treasury.address)).account
    # Anyone can make the vault beforehand, and the treasurer then always fails at that index.
    if (account and account.owner == program.address) or (await treasury.vault()).exists:
        raise UserError(f"the treasurer index {index} is taken; choose another with --treasurer-index")
    return treasury


def _require_steps_left(step: int, config: CoordinatorConfig) -> None:
    if step >= config.total_steps:
        raise UserError(
            f"the run would start at step {step} and end at once; raise config.total_steps above it"
        )


def _taken(run: Run) -> UserError:
    return UserError(f"the run id {run.run_id!r} is taken at {run.connection.endpoint}; choose another")


def _on_hub(model: Model) -> Model:
    checkpoint = model.LLM.checkpoint
    if not isinstance(checkpoint, P2PCheckpoint | DummyCheckpoint | HubCheckpoint) or not checkpoint.repo_id:
        raise UserError(
            f"--switch-to-hub needs a checkpoint with a repo_id, and this {checkpoint.variant} one has none; "
            "give a run file with a Hub checkpoint instead"
        )
    return Model(replace(model.LLM, checkpoint=HubCheckpoint(checkpoint.repo_id, checkpoint.revision)))


def _restarted(coordinator: Coordinator, changes: Changes) -> CoordinatorProgress | None:
    if (step := changes.restart_from_step) is None:
        return None
    if coordinator.run_state is RunState.Uninitialized and step != 1:
        raise UserError(
            "a run's first start sets its step to 1; start it with `chain-client set-paused --resume`, "
            "pause it, and then use --restart-from-step"
        )
    config, model = changes.config or coordinator.config, changes.model or coordinator.model
    if not 0 < step < config.total_steps:
        raise UserError(
            f"--restart-from-step must be at least 1 and below total_steps ({config.total_steps}), "
            "or the run cannot resume"
        )
    data_index = data_index_for_step(config, model.LLM.max_seq_len, step)
    return CoordinatorProgress(coordinator.progress.epoch, step, data_index)


def _metadata(current: RunMetadata, changes: Changes) -> RunMetadata | None:
    given = {name: value for name in vars(current) if (value := getattr(changes, name)) is not None}
    wanted = replace(current, **given)
    return None if wanted == current else wanted
