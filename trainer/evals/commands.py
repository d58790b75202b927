"""The messages between a training client and its evaluation process."""

from pathlib import Path

from trainer.engine.messages import Command, Done, Message
from trainer.evals.tasks import Task


class UseModel(Command[Done]):
    """Sent before every other command, so that a restarted process needs no set-up of its own."""

    folder: Path  # holds the tokenizer
    seq_len: int


class TaskSize(Message):
    documents: int


class OpenTask(Command[TaskSize]):
    task: Task
    seed: int
    limit: int | None


class Graded(Message):
    is_right: bool
    was_cut: bool


class GradeDocument(Command[Graded]):
    source: OpenTask
    document: int


class Continuation(Message):
    tokens: list[int]  # the new ones
    text: str  # all that follows the prompt
    has_ended: bool


class ContinuePrompt(Command[Continuation]):
    prompt: str
    generated: list[int]
    count: int


# While it works on a command, the process sends these to the client, which has the model.


class LogProbs(Message):
    values: list[float]


class ScoreSequences(Command[LogProbs]):
    sequences: list[list[int]]
    starts: list[int]


class NextToken(Message):
    token: int


class PredictToken(Command[NextToken]):
    tokens: list[int]
