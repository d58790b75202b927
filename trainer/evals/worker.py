"""The evaluation process: `python -m trainer.evals.worker CHANNEL`, a file descriptor.

It holds a training client's tasks and tokenizer, and asks the client to run the model.
"""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import cast

from trainer.engine import messages
from trainer.engine.messages import Command, Done, ErrorReply, Message, R
from trainer.errors import TrainerError
from trainer.evals import commands
from trainer.evals.questions import Question
from trainer.evals.scoring import grade_question, until_eos
from trainer.evals.tokenizer import EvalTokenizer

_NICENESS = 10


class EvalWorker:
    """To `scoring`, it is also the model."""

    def __init__(self, channel: socket.socket) -> None:
        self.seq_len = 0
        self._incoming, self._outgoing = channel.makefile("rb"), channel.makefile("wb")
        self._tokenizer: EvalTokenizer | None = None

    def serve(self) -> None:
        """Until the client closes the channel."""
        while True:
            try:
                reply = self._handle(messages.read(self._incoming))
            except TrainerError as error:
                reply = ErrorReply(str(error))
            messages.write(self._outgoing, reply)

    def score(self, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> list[float]:
        return self._call_client(commands.ScoreSequences(list(map(list, sequences)), list(starts))).values

    def tokens_after(self, prompt: Sequence[int]) -> Iterator[int]:
        tokens = list(prompt)
        while True:
            tokens.append(self._call_client(commands.PredictToken(tokens[-self.seq_len :])).token)
            yield tokens[-1]

    def _handle(self, command: Message) -> Message:
        match command, self._tokenizer:
            case commands.UseModel(folder, seq_len), tokenizer:
                self._tokenizer, self.seq_len = tokenizer or EvalTokenizer(folder), seq_len
                return Done()
            case commands.OpenTask() as source, _:
                return commands.TaskSize(len(_questions(source)))
            case commands.GradeDocument(source, document), EvalTokenizer() as tokenizer:
                questions, metric = _questions(source), source.task.metrics[0]
                grade = grade_question(questions[document % len(questions)], [metric], self, tokenizer)
                return commands.Graded(grade.right[metric], grade.was_cut)
            case commands.ContinuePrompt(prompt, generated, count), EvalTokenizer() as tokenizer:
                start = tokenizer.prompt(prompt)
                tokens = list(until_eos(self.tokens_after(start + generated), count, tokenizer))
                text = tokenizer.decode_after(start, generated + tokens)
                return commands.Continuation(tokens, text, tokens[-1] in tokenizer.ends)
        raise TypeError(f"unexpected {type(command).__name__}")

    def _call_client(self, command: Command[R]) -> R:
        messages.write(self._outgoing, command)
        if isinstance(reply := messages.read(self._incoming), ErrorReply):
            raise TrainerError(reply.error)
        return cast(R, reply)


@cache
def _questions(source: commands.OpenTask) -> Sequence[Question]:
    return source.task.questions(source.seed, source.limit)


if __name__ == "__main__":
    os.nice(_NICENESS)
    # The duplicate keeps the channel open until the exit, so that the client sees the real exit status.
    EvalWorker(socket.socket(fileno=os.dup(int(sys.argv[1])))).serve()
