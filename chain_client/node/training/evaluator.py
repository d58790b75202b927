"""Evaluates the model and generates sample text in the engine's idle time. It never changes the weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from statistics import fmean

from chain_client.concurrency import backoff, now, unless
from chain_client.node import events
from chain_client.node.onchain.witness_metrics import WitnessMetrics
from chain_client.node.settings import EvalConfig
from chain_client.node.training.trainer import LocalTrainer
from trainer.engine import EngineCrashed
from trainer.errors import TrainerError
from trainer.evals import commands
from trainer.evals.process import EvalProcess
from trainer.evals.prompts import PIECE_TOKENS, PROMPTS, SAMPLE_TOKENS

_REPORT_SECONDS = 30.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 3600.0


class _Job(ABC):
    name: str
    tokens_used = 0  # its share of the idle time so far
    retry_at = 0.0
    delays: Iterator[float] | None = None  # the backoff, while it keeps failing

    @abstractmethod
    def has_work(self, revision: int) -> bool: ...

    @abstractmethod
    async def advance(self, process: EvalProcess, revision: int) -> None: ...


class _TaskScoring(_Job):
    """Cycles through a task's documents. The score is the mean of each document's latest grade."""

    def __init__(self, source: commands.OpenTask, metrics: WitnessMetrics, report: events.Report) -> None:
        self.name, self._source, self._metrics, self._report = source.task.name, source, metrics, report
        self._documents = self._next = 0
        self._grades: dict[int, bool] = {}
        self._revision, self._asked = -1, 0  # how many documents this revision of the weights was asked
        self._report_at = 0.0
        self._was_cut = False

    def has_work(self, revision: int) -> bool:
        return revision != self._revision or self._asked < self._documents

    async def advance(self, process: EvalProcess, revision: int) -> None:
        self._documents = self._documents or (await process.call(self._source)).documents
        self._revision, self._asked = revision, self._asked + 1 if revision == self._revision else 1
        # Move on first, so that a document that cannot be graded does not block the rest.
        document, self._next = self._next, (self._next + 1) % self._documents
        grade = await process.call(commands.GradeDocument(self._source, document))
        self._grades[document] = grade.is_right
        if grade.was_cut and not self._was_cut:
            self._was_cut = True
            self._report(events.Notice(f"{self.name}: documents longer than a sample lose their start"))
        if len(self._grades) >= self._source.task.reported_from * self._documents:
            self._publish()

    def _publish(self) -> None:
        metric, score = self._source.task.metrics[0], fmean(self._grades.values())
        self._metrics.scored(self.name, score)
        if self._asked == self._documents or now() >= self._report_at:
            self._report_at = now() + _REPORT_SECONDS
            self._report(events.Evaluated(self.name, metric, score, len(self._grades), self._documents))


class _TextSampling(_Job):
    """Continues one prompt after another. It starts the next once witnesses have sent the last one's text."""

    name = "the sample text"

    def __init__(self, seed: int, metrics: WitnessMetrics, report: events.Report) -> None:
        self._index, self._metrics, self._report = seed % len(PROMPTS), metrics, report
        self._generated: list[int] = []

    def has_work(self, revision: int) -> bool:
        return bool(self._generated) or not self._metrics.holds_text

    async def advance(self, process: EvalProcess, revision: int) -> None:
        prompt = PROMPTS[self._index]
        continuation = await process.call(commands.ContinuePrompt(prompt, self._generated, PIECE_TOKENS))
        self._generated += continuation.tokens
        self._metrics.wrote(self._index, continuation.tokens)
        if continuation.has_ended or len(self._generated) >= SAMPLE_TOKENS:
            self._report(events.Generated(prompt, continuation.text))
            self._index, self._generated = (self._index + 1) % len(PROMPTS), []


class Evaluator:
    def __init__(
        self, config: EvalConfig, trainer: LocalTrainer, metrics: WitnessMetrics, report: events.Report
    ) -> None:
        self._config, self._trainer, self._metrics, self._report = config, trainer, metrics, report
        self._tokens_used = 0  # by the running job
        self._warned: set[str] = set()

    async def run(self) -> None:
        """Until cancelled. A failure is reported as a warning, and retried with backoff."""
        trainer = self._trainer

        def has_other_model() -> bool:
            return trainer.weights is not None and trainer.weights.origin != origin

        while True:
            await trainer.changed.until(lambda: trainer.weights)
            assert trainer.weights
            origin = trainer.weights.origin
            await unless(self._evaluate_model(), trainer.changed.until(has_other_model))

    async def _evaluate_model(self) -> None:
        """One model, through all its training. The job that has used the fewest tokens runs next."""
        config, trainer = self._config, self._trainer
        jobs: list[_Job] = [
            _TaskScoring(
                commands.OpenTask(task, config.seed, config.max_documents), self._metrics, self._report
            )
            for task in config.tasks
        ]
        jobs += [_TextSampling(config.seed, self._metrics, self._report)] if config.prompts else []
        self._metrics.begin_model(task.name for task in config.tasks)

        def due() -> list[_Job]:
            return [job for job in jobs if job.has_work(trainer.revision) and job.retry_at <= now()]

        process, floor = EvalProcess(self._run_model), 0
        try:
            while True:
                next_retry = min((job.retry_at - now() for job in jobs if job.retry_at > now()), default=None)
                if await trainer.changed.until(due, next_retry):
                    job = min(due(), key=lambda job: job.tokens_used)
                    floor, self._tokens_used = max(floor, job.tokens_used), 0  # waiting earns a job no credit
                    await self._advance(job, process)
                    job.tokens_used = floor + self._tokens_used
        finally:
            await process.close()

    async def _advance(self, job: _Job, process: EvalProcess) -> None:
        trainer = self._trainer
        await trainer.changed.until(lambda: trainer.weights)
        assert trainer.weights
        try:
            await process.call(commands.UseModel(trainer.weights.folder, trainer.engine.seq_len))
            await job.advance(process, trainer.revision)
            job.delays = None
        except TrainerError as error:
            job.delays = job.delays or backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
            job.retry_at = now() + next(job.delays)
            if (message := f"cannot evaluate {job.name}, and training goes on: {error}") not in self._warned:
                self._warned.add(message)
                self._report(events.Trouble(message))

    async def _run_model(
        self, query: commands.ScoreSequences | commands.PredictToken
    ) -> commands.LogProbs | commands.NextToken:
        """Training preempts these calls, so each is repeated until it completes."""
        trainer = self._trainer
        while True:
            await trainer.changed.until(lambda: trainer.weights)
            engine = trainer.engine
            try:
                if isinstance(query, commands.ScoreSequences):
                    if (scores := await engine.score(query.sequences, query.starts)) is not None:
                        self._tokens_used += sum(map(len, query.sequences))
                        return commands.LogProbs(scores)
                elif (token := await engine.next_token(query.tokens)) is not None:
                    self._tokens_used += len(query.tokens)
                    return commands.NextToken(token)
            except EngineCrashed:
                if trainer.weights and trainer.engine is engine:  # otherwise it was closed on purpose
                    raise
