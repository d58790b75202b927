"""Grading a model's answer by upstream's rules, for both the `evaluate` command and a training client."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from trainer.errors import TrainerError
from trainer.evals.questions import MultipleChoice, OpenQuestion, Question
from trainer.evals.tokenizer import EvalTokenizer

_MAX_ANSWER_TOKENS = 1024
_NEXT_QUESTION = "Question:"
_FINAL_ANSWER = re.compile(r"answer is \(?([A-J])")


class LanguageModel(Protocol):
    @property
    def seq_len(self) -> int:
        """The longest sequence that it reads."""
        ...

    def score(self, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> list[float]:
        """The log-probability of each `sequence[start:]`."""
        ...

    def tokens_after(self, prompt: Sequence[int]) -> Iterator[int]:
        """The likeliest token each time, without end."""
        ...


@dataclass(frozen=True)
class Grade:
    right: dict[str, bool]  # by metric
    was_cut: bool  # the start of the context did not fit


def grade_question(
    question: Question, metrics: Sequence[str], model: LanguageModel, tokenizer: EvalTokenizer
) -> Grade:
    if isinstance(question, OpenQuestion):
        return _grade_open(question, model, tokenizer)
    return _grade_choice(question, metrics, model, tokenizer)


def until_eos(tokens: Iterator[int], limit: int, tokenizer: EvalTokenizer) -> Iterator[int]:
    """At most `limit`, and none after one that ends the text."""
    for token in islice(tokens, limit):
        yield token
        if token in tokenizer.ends:
            return


def _grade_choice(
    question: MultipleChoice, metrics: Sequence[str], model: LanguageModel, tokenizer: EvalTokenizer
) -> Grade:
    choices, start = question.choices, 1 + len(tokenizer.encode(question.context))
    sequences = [[tokenizer.start, *tokenizer.encode(f"{question.context} {choice}")] for choice in choices]
    # A choice that merges into the context's last token is scored by that token.
    scores = _score_ends(model, sequences, [max(1, len(sequence) - start) for sequence in sequences])
    rankings = {
        "acc": scores,
        "acc_norm": [s / max(1, len(choice.encode())) for s, choice in zip(scores, choices, strict=True)],
    }
    if "acc_uncond" in metrics:
        bare = [_bare_answer(*pair, tokenizer) for pair in zip(sequences, choices, strict=True)]
        priors = _score_ends(model, bare, [len(sequence) - 1 for sequence in bare])
        rankings["acc_uncond"] = [score - prior for score, prior in zip(scores, priors, strict=True)]
    right = {metric: rankings[metric].index(max(rankings[metric])) == question.answer for metric in metrics}
    return Grade(right, max(map(len, sequences)) > model.seq_len)


def _score_ends(
    model: LanguageModel, sequences: Sequence[Sequence[int]], counts: Sequence[int]
) -> list[float]:
    """The log-probability of each sequence's last `count` tokens, after as much of the rest as fits."""
    if max(counts) >= model.seq_len:
        raise TrainerError(
            f"a choice does not fit the {model.seq_len} tokens that the model reads: shorten it"
        )
    cut = [sequence[-model.seq_len :] for sequence in sequences]
    scores = model.score(cut, [len(sequence) - count for sequence, count in zip(cut, counts, strict=True)])
    if any(map(math.isnan, scores)):
        raise TrainerError("the model's output is not a number: its weights have diverged")
    return scores


def _bare_answer(sequence: list[int], choice: str, tokenizer: EvalTokenizer) -> list[int]:
    """The shortest ending that holds "Answer:" and the choice."""
    wanted = f"Answer: {choice}"
    for count in range(2, len(sequence)):
        if wanted in tokenizer.decode(sequence[-count:]):
            return sequence[-count:]
    return tokenizer.encode(wanted)  # the tokenizer does not give every character back


def _grade_open(question: OpenQuestion, model: LanguageModel, tokenizer: EvalTokenizer) -> Grade:
    prompt, generated, text = [tokenizer.start, *tokenizer.encode(question.context)], [], ""
    for token in until_eos(model.tokens_after(prompt), _MAX_ANSWER_TOKENS, tokenizer):
        generated.append(token)
        text, next_question, _ = tokenizer.decode(generated).partition(_NEXT_QUESTION)
        if next_question:
            break
    is_right = _FINAL_ANSWER.findall(text)[-1:] == [question.answer]
    return Grade({"acc": is_right}, len(prompt) + len(generated) - 1 > model.seq_len)
