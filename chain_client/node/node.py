"""A client's life: follow the run, have the right weights for each epoch, work it, and keep the result."""

from collections import deque
from contextlib import aclosing

from solders.keypair import Keypair
from solders.pubkey import Pubkey

from chain_client.chain.clock import ChainClock
from chain_client.chain.funds import format_sol
from chain_client.chain.sender import Sender
from chain_client.concurrency import Tasks, background, in_daemon_thread, unless
from chain_client.errors import UserError
from chain_client.node import events, job
from chain_client.node.audit import Auditor
from chain_client.node.ballot import Ballot
from chain_client.node.checkpoints import Checkpoints
from chain_client.node.custody import Custody, Weights
from chain_client.node.desk import Desk
from chain_client.node.meter import Meter
from chain_client.node.postman import Postman
from chain_client.node.preflight import Admission, admit
from chain_client.node.presence import keep_joining, keep_ticking
from chain_client.node.purse import watch_balance
from chain_client.node.settings import Settings
from chain_client.node.shift import Shift
from chain_client.node.view import View
from chain_client.node.workbench import Workbench
from chain_client.protocol.epoch import RETAINED_ROUNDS, Epoch
from chain_client.protocol.schedule import is_cold_start
from chain_client.protocol.state import InstanceState, NodeIdentity, RunState
from chain_client.protocol.succession import Boundary
from chain_client.swarm.peers import Peers
from trainer.engine import EngineCrashed
from trainer.errors import TrainerError
from trainer.models.folder import CONFIG

_CRASHES_IN_A_ROW = 3


async def train(
    sender: Sender, run_id: str, identity: Keypair, settings: Settings, report: events.Report
) -> None:
    """Take part in a run, as the sender's payer, until it finishes and its final weights are saved."""
    admission = await admit(sender.connection, run_id, sender.payer.pubkey(), settings.authorizer, report)
    await Node(admission, sender, identity, settings, report).run()


class Node:
    def __init__(
        self,
        admission: Admission,
        sender: Sender,
        identity: Keypair,
        settings: Settings,
        report: events.Report,
    ) -> None:
        self._admission, self._settings, self._report = admission, settings, report
        self._run = run = admission.run
        self._me = NodeIdentity(bytes(sender.payer.pubkey()), bytes(identity.pubkey()))
        self._view = View(admission.state)
        self._postman = Postman(run, sender, admission.authorization, report)
        self._desk = desk = Desk(self._view, bytes(run.main_authority))
        self._peers = Peers(identity, bytes(run.account_address), settings.network, desk.admits, desk.answer)
        self._store = Checkpoints(
            settings.checkpoint_dir,
            run.run_id,
            str(run.account_address),
            str(sender.payer.pubkey()),
            settings.keep_steps,
        )
        self._waiting: deque[Shift] = deque()  # epochs of ours that we have yet to conclude, oldest first
        self._ballot = desk.ballot = Ballot(self._me.signer, self._view, self._peers, self._next_vote_epoch)
        self._custody = desk.custody = Custody(self._store, self._ballot, self._peers, settings, report)
        self._bench = Workbench(self._me.signer, settings, report)
        self._auditor = Auditor(settings.audit_percent, self._bench, report)
        self._meter = Meter()
        self._prepared: tuple[object, Weights] | None = None
        self._has_loaded = False
        self._crashes = 0
        self._phase: events.PhaseChanged | None = None

    async def run(self) -> None:
        run, wallet, balance = self._run, str(Pubkey(self._me.signer)), format_sol(self._admission.balance)
        self._report(
            events.Started(run.run_id, str(run.connection.endpoint), wallet, balance, str(self._store.root))
        )
        try:
            await self._plan_before_joining()
            async with (
                self._peers.listening() as record,
                ChainClock(run.connection) as clock,
                background() as tasks,
            ):
                self._report(events.Listening(record.peer.hex(), record.addresses))
                self._observe(self._admission.state, tasks)
                tasks.start(self._follow(tasks))
                tasks.start(keep_ticking(self._view, self._me.signer, clock, self._postman, self._is_busy))
                tasks.start(keep_joining(self._view, self._me, self._postman, self._is_willing))
                tasks.start(watch_balance(run.connection, Pubkey(self._me.signer), self._report))
                await self._work()
                await self._bench.close()
                await self._finish()
        finally:
            await self._bench.close()

    # Following the chain

    async def _follow(self, tasks: Tasks) -> None:
        try:
            async with aclosing(self._run.follow()) as accounts:
                while self._view.state.coordinator.run_state is not RunState.Finished:
                    state = (await anext(accounts)).state
                    self._observe(state, tasks)
                    job.require_our_version(state)
        except UserError:
            # The owner closed the run or changed its version, perhaps while we were still saving.
            await self._view.changed.until(lambda: not any(shift.epoch.over for shift in self._waiting))
            raise

    def _observe(self, state: InstanceState, tasks: Tasks) -> None:
        coordinator, epoch = state.coordinator, state.coordinator.epoch_state
        for shift in self._waiting:
            shift.observe(state)
        under_way = coordinator.run_state.in_round or coordinator.run_state is RunState.Warmup
        is_new = all(exchange.epoch_id != epoch.start_timestamp for exchange in self._desk.exchanges)
        if under_way and is_new and any(client.id == self._me for client in epoch.clients):
            restarted = self._phase is None and coordinator.run_state.in_round
            shift = Shift(
                Epoch(self._me.signer, state, restarted=restarted),
                self._peers,
                self._bench,
                self._postman,
                self._meter,
                self._report,
            )
            self._waiting.append(shift)
            self._desk.exchanges.append(shift.exchange)
            tasks.start(shift.run())
            tasks.start(self._auditor.follow(shift.epoch, shift.exchange, shift.changed))
        if len(self._desk.exchanges) > 1 and epoch.current_round.height >= RETAINED_ROUNDS:
            self._desk.exchanges.popleft()
        self._custody.observe(state)
        self._view.update(state)

        counts = len(epoch.clients), len(state.clients_state.pending), coordinator.config.init_min_clients
        phase = events.PhaseChanged(
            coordinator.run_state, coordinator.progress.epoch, coordinator.progress.step, *counts
        )
        if phase != self._phase:
            self._phase = phase
            self._report(phase)

    def _is_busy(self) -> bool:
        return any(shift.is_busy for shift in self._waiting if not shift.epoch.over)

    def _is_willing(self) -> bool:
        """Load first and join second, unless the weights are with peers, who serve only the roster."""
        if self._custody.lost or any(shift.failure for shift in self._waiting):
            return False
        return self._has_loaded or not self._can_prepare()

    def _next_vote_epoch(self) -> int:
        return self._waiting[0].epoch.number if self._waiting else Boundary.of(self._view.state).epochs_done

    # Working

    async def _plan_before_joining(self) -> None:
        state, own = self._view.state, self._custody.newest_folder
        if state.coordinator.run_state is RunState.Finished:
            return
        try:
            llm, trust = state.coordinator.llm, self._settings.trust
            config = own / CONFIG if own else await in_daemon_thread(job.model_config, llm, trust)
        except (UserError, TrainerError) as error:
            if Boundary.of(state).epochs_done == 0:
                raise
            self._report(events.Notice(f"planning waits for the peers' copy of the model: {error}"))
        else:
            await self._bench.arrange(state, config)

    async def _work(self) -> None:
        view = self._view
        while self._waiting or view.state.coordinator.run_state is not RunState.Finished:
            shift, need = self._waiting[0] if self._waiting else None, self._need()
            if shift and (shift.weights or shift.epoch.over):
                await self._conclude(shift)
            elif not self._can_prepare() or (self._prepared and self._prepared[0] == need and not shift):
                await view.changed.wait()
            elif shift and self._prepared and self._prepared[0] == need:
                await self._begin(shift, self._prepared[1])
            else:
                await unless(self._prepare(), view.changed.until(lambda: self._need() != need))  # noqa: B023

    def _need(self) -> object:
        """Everything that decides what the engine must hold."""
        state = self._view.state
        llm = state.coordinator.llm
        finished = state.coordinator.run_state is RunState.Finished
        return (
            Boundary.of(state),
            llm.optimizer,
            llm.max_seq_len,
            llm.data_location,
            state.coordinator.config,
            finished,
        )

    def _can_prepare(self) -> bool:
        state = self._view.state
        if state.coordinator.run_state.in_round or state.coordinator.run_state is RunState.Warmup:
            return bool(self._waiting)
        return (
            Boundary.of(state).epochs_done == 0
            or self._view.roster.get(self._me.signer) == self._me.p2p_identity
        )

    async def _prepare(self) -> None:
        state, need, self._prepared = self._view.state, self._need(), None
        job.require_trainable(state)
        weights = await self._custody.starting_weights(state)
        await self._bench.load(self._view.state, weights)
        self._prepared, self._has_loaded = (need, weights), True
        self._view.changed.notify()

    async def _begin(self, shift: Shift, weights: Weights) -> None:
        await self._bench.load(self._view.state, weights)  # plans again if our share has changed
        if is_cold_start(shift.epoch.coordinator):
            await self._bench.engine.reset_momentum()
        shift.begin(weights)

    async def _conclude(self, shift: Shift) -> None:
        await shift.changed.until(lambda: shift.ended)
        epoch, failure = shift.epoch, shift.failure
        if shift.weights and epoch.has_weights and epoch.height >= 0:
            self._bench.saved_as(
                await self._custody.save(epoch, shift.weights.origin, self._bench.engine.save)
            )
        self._waiting.popleft()
        self._prepared = None
        self._view.changed.notify()
        self._crashes = self._crashes + 1 if failure else 0
        if isinstance(failure, EngineCrashed) and self._crashes < _CRASHES_IN_A_ROW:
            await self._bench.close()
        elif failure and self._view.state.coordinator.run_state is not RunState.Finished:
            raise failure

    async def _finish(self) -> None:
        state = self._view.state
        snapshot = await self._custody.latest_snapshot(state)
        if snapshot is None or Boundary.of(state).loses_training(snapshot.id):
            raise UserError(
                f"run {self._run.run_id!r} has finished, and nobody in reach has its final weights; "
                "try again while a client that has them is running"
            )
        self._report(events.Finished(snapshot.id.step, str(snapshot.folder), snapshot.id.weights_hash.hex()))
        epoch = state.coordinator.epoch_state
        owed = {client.id.signer for client in (*epoch.clients, *epoch.exited_clients)}
        owed |= {client.id.signer for client in state.clients_state.pending}
        if not await self._ballot.spread(owed, self._settings.linger):
            self._report(
                events.Notice("some clients have not fetched the final weights; leaving all the same")
            )
