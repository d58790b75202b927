"""The running client: its parts put together, and fed with each state of the run."""

from contextlib import aclosing

from solders.keypair import Keypair
from solders.pubkey import Pubkey

from chain_client.chain.clock import ChainClock
from chain_client.chain.errors import ProgramError
from chain_client.chain.funds import format_sol
from chain_client.chain.tx.sender import Sender
from chain_client.concurrency import Tasks, background
from chain_client.errors import UserError
from chain_client.node import events
from chain_client.node.checkpoint.manager import CheckpointManager
from chain_client.node.checkpoint.store import CheckpointStore
from chain_client.node.checkpoint.upload import Uploader
from chain_client.node.checkpoint.voting import CheckpointVoting
from chain_client.node.epoch_loop import EpochLoop
from chain_client.node.epoch_runner import EpochRunner
from chain_client.node.onchain.balance import Bookkeeper
from chain_client.node.onchain.crank import keep_joining, keep_ticking
from chain_client.node.onchain.transactions import TxSubmitter
from chain_client.node.onchain.witness_metrics import WitnessMetrics
from chain_client.node.peer_server import PeerServer
from chain_client.node.settings import Settings
from chain_client.node.startup import JoinContext, check_can_join, instance_lock
from chain_client.node.status import RunStateCache, StatusReporter
from chain_client.node.training import run_config
from chain_client.node.training.audit import Auditor
from chain_client.node.training.evaluator import Evaluator
from chain_client.node.training.trainer import LocalTrainer
from chain_client.protocol.checkpoint_choice import EpochBoundary
from chain_client.protocol.epoch import RETAINED_ROUNDS, Epoch
from chain_client.protocol.state import InstanceState, NodeIdentity, RunState
from chain_client.swarm.peers import Peers


async def train(
    sender: Sender, run_id: str, identity: Keypair, settings: Settings, report: events.Report
) -> None:
    """Take part in a run, as the sender's payer, until it finishes and its final weights are saved."""
    admission = await check_can_join(sender, run_id, settings.authorizer, report)
    with instance_lock(admission.run.account_address, sender.payer.pubkey()):
        await Node(admission, sender, identity, settings, report).run()


class Node:
    def __init__(
        self,
        admission: JoinContext,
        sender: Sender,
        identity: Keypair,
        settings: Settings,
        report: events.Report,
    ) -> None:
        self._admission, self._settings, self._report = admission, settings, report
        self._run = run = admission.run
        self._me = NodeIdentity(bytes(sender.payer.pubkey()), bytes(identity.pubkey()))
        self._view = RunStateCache(admission.state)
        self._postman = TxSubmitter(run, sender, admission.authorization, report)
        self._desk = desk = PeerServer(self._view, bytes(admission.owner))
        self._peers = Peers(identity, bytes(run.account_address), settings.network, desk.admits, desk.answer)
        self._store = CheckpointStore(
            settings.checkpoint_dir,
            run.run_id,
            str(run.account_address),
            str(sender.payer.pubkey()),
            settings.keep_steps,
        )
        self._ballot = desk.ballot = CheckpointVoting(
            self._me.signer, self._view, self._peers, self._next_vote_epoch
        )
        self._custody = desk.custody = CheckpointManager(
            admission.state, self._store, self._ballot, self._peers, settings, report
        )
        self._bench = LocalTrainer(self._me.signer, identity, settings, report)
        self._rota = EpochLoop(self._me, self._view, self._custody, self._bench, report)
        self._auditor = Auditor(settings.audit_percent, self._bench, report)
        self._meter = WitnessMetrics()
        self._publisher = settings.upload and Uploader(
            settings.upload, self._custody, self._view, self._postman, report
        )
        self._clock = ChainClock(run.connection)
        self._herald = StatusReporter(self._me.signer, self._clock, report)

    async def run(self) -> None:
        run, wallet, rota = self._run, Pubkey(self._me.signer), self._rota
        cluster, balance = str(run.connection.endpoint), format_sol(self._admission.balance)
        self._report(events.Started(run.run_id, cluster, str(wallet), balance, str(self._store.root)))
        books = Bookkeeper(run.connection, wallet, self._admission.balance, self._report)
        try:
            if self._publisher:
                await self._publisher.check()
            await rota.plan_ahead(self._settings.policy)
            async with (
                self._peers.listening() as record,
                self._clock as clock,
                background() as tasks,
            ):
                self._report(events.Listening(record.peer.hex(), record.addresses))
                self._observe(self._admission.state, tasks, is_first=True)
                tasks.start(self._follow(tasks))
                tasks.start(self._join())
                tasks.start(keep_ticking(self._view, self._me.signer, clock, self._postman, rota.is_busy))
                tasks.start(books.watch())
                if self._publisher:
                    tasks.start(self._publisher.run())
                if eval_config := self._settings.eval_config:
                    tasks.start(Evaluator(eval_config, self._bench, self._meter, self._report).run())
                await rota.work()
                await self._bench.close()
                await books.read()
                await self._finish()
                if self._publisher:
                    await self._publisher.finish()
        finally:
            await self._bench.close()

    async def _follow(self, tasks: Tasks) -> None:
        try:
            async with aclosing(self._run.follow()) as accounts:
                while self._view.state.coordinator.run_state is not RunState.Finished:
                    state = (await anext(accounts)).state
                    self._observe(state, tasks)
                    run_config.require_our_version(state)
        except UserError:
            # The owner closed the run or changed its version, perhaps while we were still saving.
            shifts = self._rota.shifts
            await self._view.changed.until(lambda: not any(s.weights and s.epoch.over for s in shifts))
            raise

    async def _join(self) -> None:
        try:
            await keep_joining(self._view, self._me, self._postman, self._rota.is_willing)
        except ProgramError:
            # Members rejoin before their epoch ends. It is still worth finishing and saving.
            await self._view.changed.until(lambda: not self._rota.shifts)
            if self._view.state.coordinator.run_state is not RunState.Finished:
                raise

    def _observe(self, state: InstanceState, tasks: Tasks, *, is_first: bool = False) -> None:
        coordinator, epoch, exchanges = state.coordinator, state.coordinator.epoch_state, self._desk.exchanges
        for shift in self._rota.shifts:
            shift.observe(state)
        is_new = all(exchange.epoch_id != epoch.start_timestamp for exchange in exchanges)
        if coordinator.run_state.in_epoch and is_new and any(c.id == self._me for c in epoch.clients):
            self._start_shift(state, tasks, restarted=is_first and coordinator.run_state.in_round)
        if len(exchanges) > 1 and epoch.current_round.height >= RETAINED_ROUNDS:
            exchanges.popleft()
        self._custody.history.observe(state)
        self._view.update(state)
        self._herald.observe(state, self._peers.connected)

    def _start_shift(self, state: InstanceState, tasks: Tasks, *, restarted: bool) -> None:
        epoch = Epoch(self._me.signer, state, restarted=restarted)
        shift = EpochRunner(epoch, self._peers, self._bench, self._postman, self._meter, self._report)
        self._rota.shifts.append(shift)
        self._desk.exchanges.append(shift.exchange)
        tasks.start(shift.run())
        tasks.start(self._auditor.follow(epoch, shift.exchange, shift.changed))

    def _next_vote_epoch(self) -> int:
        return self._rota.next_vote_epoch()

    async def _finish(self) -> None:
        state, run_id = self._view.state, self._run.run_id
        if self._me.signer not in self._view.roster:
            raise UserError(f"run {run_id!r} finished before this client could join; choose another run")
        snapshot = await self._custody.latest_snapshot(state)
        if snapshot is None or EpochBoundary.of(state).loses_training(snapshot.id):
            raise UserError(
                f"run {run_id!r} has finished, and nobody in reach has its final weights; "
                "try again while a client that has them is running"
            )
        self._report(events.Finished(snapshot.id.step, str(snapshot.folder), snapshot.id.weights_hash.hex()))
        epoch = state.coordinator.epoch_state
        owed = {c.id.signer for c in (*epoch.clients, *epoch.exited_clients)}
        owed |= {c.id.signer for c in state.clients_state.pending}
        if not await self._ballot.spread(owed, self._settings.linger):
            self._report(
                events.Notice("not every client has fetched the final weights; leaving all the same")
            )
