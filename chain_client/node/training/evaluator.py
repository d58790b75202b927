"""Scoring the model and sampling its text in idle time. It reports, and changes nothing."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from chain_client.concurrency import unless
from chain_client.node import events
from chain_client.node.onchain.witness_metrics import WitnessMetrics
from chain_client.node.settings import EvalConfig
from chain_client.node.training.trainer import LocalTrainer
from trainer.engine import EngineCrashed
from trainer.engine.messages import Message
from trainer.errors import TrainerError
from trainer.evals import Task
from trainer.evals.process import EvalProcess
from trainer.evals.prompts import PIECE_TOKENS, PROMPTS, SAMPLE_TOKENS

_REPORT_SECONDS = 30.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 3600.0  # after a failure; it doubles

_Request = Callable[..., Awaitable[dict[str, Any]]]


class _Job(ABC):
    def __init__(self, name: str, meter: WitnessMetrics, report: events.Report) -> None:
        self.name, self._meter, self._report = name, meter, report
        self.tokens_read = 0  # its share of the idle time so far
        self.pause = self.not_before = 0.0

    @abstractmethod
    def has_work(self, revision: int) -> bool: ...

    @abstractmethod
    async def advance(self, request: _Request, revision: int) -> None: ...


class _Scoring(_Job):
    """Goes round a task's documents. The score is the mean of each one's latest mark."""

    def __init__(
        self, task: Task, eval_config: EvalConfig, meter: WitnessMetrics, report: events.Report
    ) -> None:
        super().__init__(task.name, meter, report)
        self._task = task
        self._paper = {"task": asdict(task), "seed": eval_config.seed, "limit": eval_config.max_documents}
        self._documents = self._next = 0
        self._marks: dict[int, bool] = {}
        self._right = 0
        self._revision, self._asked = -1, 0  # how many documents these very weights have been asked
        self._report_at = 0.0
        self._was_cut = False

    def has_work(self, revision: int) -> bool:
        return revision != self._revision or self._asked < self._documents

    async def advance(self, request: _Request, revision: int) -> None:
        self._documents = self._documents or (await request("open", **self._paper))["documents"]
        self._revision, self._asked = revision, self._asked + 1 if revision == self._revision else 1
        # The place moves on first, so that a document that cannot be scored does not hold up the rest.
        document, self._next = self._next, (self._next + 1) % self._documents
        result = await request("mark", document=document, **self._paper)
        self._right += result["is_right"] - self._marks.get(document, False)
        self._marks[document] = result["is_right"]
        if result["was_cut"] and not self._was_cut:
            self._was_cut = True
            self._report(events.Notice(f"{self.name}: documents longer than a sample lose their start"))
        if len(self._marks) >= self._task.reported_from * self._documents:
            self._publish(self._right / len(self._marks))

    def _publish(self, score: float) -> None:
        self._meter.scored(self.name, score)
        if self._asked == self._documents or time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + _REPORT_SECONDS
            metric = self._task.metrics[0]
            self._report(events.Evaluated(self.name, metric, score, len(self._marks), self._documents))


class _Sampling(_Job):
    """Continues one prompt after another, each once witnesses have carried off the last."""

    def __init__(self, seed: int, meter: WitnessMetrics, report: events.Report) -> None:
        super().__init__("the sample text", meter, report)
        self._index = seed % len(PROMPTS)
        self._written: list[int] = []

    def has_work(self, revision: int) -> bool:
        return bool(self._written) or not self._meter.holds_text

    async def advance(self, request: _Request, revision: int) -> None:
        prompt = PROMPTS[self._index]
        result = await request("write", prompt=prompt, written=self._written, count=PIECE_TOKENS)
        self._written += result["piece"]
        self._meter.wrote(self._index, result["piece"])
        if result["has_ended"] or len(self._written) >= SAMPLE_TOKENS:
            self._report(events.Generated(prompt, result["text"]))
            self._index, self._written = (self._index + 1) % len(PROMPTS), []


class Evaluator:
    def __init__(
        self, eval_config: EvalConfig, bench: LocalTrainer, meter: WitnessMetrics, report: events.Report
    ) -> None:
        self._config, self._bench, self._meter, self._report = eval_config, bench, meter, report
        self._tokens_read = 0
        self._warned: set[str] = set()

    async def run(self) -> None:
        """Until cancelled. A failure is a warning."""
        bench = self._bench

        def has_other_model() -> bool:
            return bench.weights is not None and bench.weights.origin != origin

        while True:
            await bench.changed.until(lambda: bench.weights)
            assert bench.weights
            origin = bench.weights.origin
            await unless(self._examine(), bench.changed.until(has_other_model))

    async def _examine(self) -> None:
        """One model, through all its training."""
        eval_config, bench, marker = self._config, self._bench, EvalProcess(self._consult)
        jobs: list[_Job] = [
            _Scoring(task, eval_config, self._meter, self._report) for task in eval_config.tasks
        ]
        jobs += [_Sampling(eval_config.seed, self._meter, self._report)] if eval_config.prompts else []
        self._meter.begin_model(task.name for task in eval_config.tasks)

        def due() -> list[_Job]:
            return [j for j in jobs if j.has_work(bench.revision) and j.not_before <= time.monotonic()]

        async def request(kind: str, **fields: Any) -> dict[str, Any]:
            await bench.changed.until(lambda: bench.weights)
            assert bench.weights
            folder, seq_len = str(bench.weights.folder.absolute()), bench.engine.seq_len
            return await marker.request(kind, folder=folder, seq_len=seq_len, **fields)

        try:
            pace = 0
            while True:
                await bench.changed.until(due)
                job = min(due(), key=lambda job: job.tokens_read)
                pace, self._tokens_read = max(pace, job.tokens_read), 0  # a rest earns a job no credit
                await self._advance(job, request)
                job.tokens_read = pace + self._tokens_read
        finally:
            await marker.close()

    async def _advance(self, job: _Job, request: _Request) -> None:
        try:
            await job.advance(request, self._bench.revision)
            job.pause = 0
        except TrainerError as error:
            job.pause = min(max(2 * job.pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            job.not_before = time.monotonic() + job.pause
            if (message := f"cannot evaluate {job.name}, and training goes on: {error}") not in self._warned:
                self._warned.add(message)
                self._report(events.Trouble(message))

    async def _consult(self, question: Message) -> list[float] | int:
        """The engine drops this for any real work, and it is asked again."""
        bench, fields = self._bench, question.fields
        while True:
            await bench.changed.until(lambda: bench.weights)
            engine = bench.engine
            try:
                if question.kind == "score":
                    if (scores := await engine.score(fields["sequences"], fields["starts"])) is not None:
                        self._tokens_read += sum(map(len, fields["sequences"]))
                        return [score.log_prob for score in scores]
                elif (token := await engine.next_token(fields["tokens"])) is not None:
                    self._tokens_read += len(fields["tokens"])
                    return token
            except EngineCrashed:
                if bench.weights and bench.engine is engine:  # otherwise it was closed on purpose
                    raise
