"""The process that holds a training client's tasks and tokenizer. It borrows the client's model.

It reads a request, and writes a result or a failure. In between it may ask for scores or a next token.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from trainer.engine import messages
from trainer.engine.messages import Message
from trainer.errors import TrainerError
from trainer.evals.questions import Question
from trainer.evals.scoring import mark, until_the_end
from trainer.evals.tasks import Task
from trainer.evals.text import Tokenizer

_NICENESS = 10


@dataclass(frozen=True)
class _Line:
    incoming: BinaryIO
    outgoing: BinaryIO

    def exchange(self, kind: str, **fields: Any) -> Message:
        self.outgoing.writelines(Message(kind, fields).frames())
        self.outgoing.flush()
        return messages.read(self.incoming)


@dataclass(frozen=True)
class _BorrowedModel:
    line: _Line
    seq_len: int

    def score(self, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> list[float]:
        return list(self._ask("score", sequences=sequences, starts=starts))

    def tokens_after(self, prompt: Sequence[int]) -> Iterator[int]:
        tokens = list(prompt)
        while True:
            tokens.append(self._ask("next_token", tokens=tokens[-self.seq_len :]))
            yield tokens[-1]

    def _ask(self, kind: str, **fields: Any) -> Any:
        reply = self.line.exchange(kind, **fields)
        if reply.kind == "failed":
            raise TrainerError(reply.fields["error"])
        return reply.fields["answer"]


class _Requests:
    """A method for each kind. A request says all that it needs, so a new process can take over."""

    def __init__(self, line: _Line) -> None:
        self._line = line
        self._tokenizer: Tokenizer | None = None
        self._questions: dict[str, Sequence[Question]] = {}

    def serve(self, kind: str, folder: str, seq_len: int, **fields: Any) -> dict[str, Any]:
        tokenizer = self._tokenizer = self._tokenizer or Tokenizer(Path(folder))
        result: dict[str, Any] = getattr(self, kind)(_BorrowedModel(self._line, seq_len), tokenizer, **fields)
        return result

    def open(
        self, model: _BorrowedModel, tokenizer: Tokenizer, task: dict[str, Any], seed: int, limit: int | None
    ) -> dict[str, Any]:
        if task["name"] not in self._questions:
            self._questions[task["name"]] = Task(**task).questions(seed, limit)
        return {"documents": len(self._questions[task["name"]])}

    def mark(
        self, model: _BorrowedModel, tokenizer: Tokenizer, document: int, **paper: Any
    ) -> dict[str, Any]:
        documents, task = self.open(model, tokenizer, **paper)["documents"], Task(**paper["task"])
        marks = mark(self._questions[task.name][document % documents], task.metrics[:1], model, tokenizer)
        return {"is_right": marks.right[task.metrics[0]], "was_cut": marks.was_cut}

    def write(
        self, model: _BorrowedModel, tokenizer: Tokenizer, prompt: str, written: list[int], count: int
    ) -> dict[str, Any]:
        start = tokenizer.prompt(prompt)
        piece = list(until_the_end(model.tokens_after(start + written), count, tokenizer))
        text = tokenizer.decode_after(start, written + piece)
        return {"piece": piece, "text": text, "has_ended": piece[-1] in tokenizer.ends}


def main() -> None:
    os.nice(_NICENESS)
    line = _Line(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # whatever a library prints must stay off the line
    requests, request = _Requests(line), messages.read(line.incoming)
    while True:  # until the client closes the line, however it ends
        try:
            result = requests.serve(request.kind, **request.fields)
        except TrainerError as error:
            request = line.exchange("failed", error=str(error))
        else:
            request = line.exchange("done", **result)


if __name__ == "__main__":
    main()
