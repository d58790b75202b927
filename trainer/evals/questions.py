"""What a task asks, and task files: JSON Lines of multiple choice."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, TypeVar

from trainer.errors import TrainerError
from trainer.files import as_text

T = TypeVar("T")

MAX_FILE_BYTES = 64 << 20
MAX_CHOICES = 100
_SPACES = " \t\xa0"
_EXAMPLE = '{"context": "The sky is", "choices": ["blue", "green"], "answer": 0}'


@dataclass(frozen=True)
class MultipleChoice:
    context: str
    choices: tuple[str, ...]
    answer: int


@dataclass(frozen=True)
class OpenQuestion:
    """The model writes its reasoning, and names a letter."""

    context: str
    answer: str


Question = MultipleChoice | OpenQuestion


def draw(documents: Sequence[T], seed: int, limit: int | None) -> list[T]:
    """Shuffled, because data sets are sorted by subject and a part must stand for the whole."""
    return random.Random(seed).sample(documents, len(documents))[:limit]


def read_task_file(path: Path) -> list[MultipleChoice]:
    questions = []
    for number, line in enumerate(_text(path).split("\n"), 1):
        if line := line.replace("\ufeff", "").strip():  # joined files have a mark at each joint
            try:
                questions.append(_question(line))
            except ValueError as fault:
                raise TrainerError(f"{str(path)!r}, line {number}: {fault}") from None
    if not questions:
        raise TrainerError(f"{str(path)!r} has no questions: write one on each line, like {_EXAMPLE}")
    return questions


def _text(path: Path) -> str:
    try:
        if not path.is_file():  # it is read more than once, so a pipe will not do
            raise TrainerError(f"there is no task file {str(path)!r}: check the path")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise TrainerError(f"{str(path)!r} is over {MAX_FILE_BYTES >> 20} MiB: keep fewer questions")
        with as_text(path.open("rb")) as file:
            return file.read()
    except OSError as error:
        raise TrainerError(f"cannot read {str(path)!r} ({error.strerror}): check the path") from None
    except UnicodeDecodeError:
        raise TrainerError(f"{str(path)!r} is not UTF-8 text: save it as UTF-8") from None


def _question(line: str) -> MultipleChoice:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict):
        raise ValueError(f"not a JSON object; write each question on one line, like {_EXAMPLE}")
    fields = {key.strip().lower(): value for key, value in entry.items()}
    context, choices = fields.get("context"), fields.get("choices")
    if not isinstance(context, str):
        raise ValueError(f'no "context" text; a question looks like {_EXAMPLE}')
    if not isinstance(choices, list) or not 2 <= len(choices) <= MAX_CHOICES:
        raise ValueError(f'"choices" must be a list of 2 to {MAX_CHOICES} texts')
    if not all(isinstance(choice, str) and choice.strip() for choice in choices):
        raise ValueError("a choice is empty or not text; put each in double quotes")
    if re.search("[\ud800-\udfff]", "".join([context, *choices])):
        raise ValueError("it holds half of a character (a lone surrogate); remove that")
    texts = tuple(choice.strip() for choice in choices)
    return MultipleChoice(context.strip(_SPACES), texts, _position(fields.get("answer"), texts))


def _position(answer: Any, choices: tuple[str, ...]) -> int:
    positions = range(len(choices))
    if type(answer) in (int, float) and answer in positions:
        return int(answer)
    if isinstance(answer, str) and (label := answer.strip()):
        found = {at for at in positions if label in (choices[at], str(at))}
        if len({choices[at] for at in found}) > 1:
            raise ValueError(f'"answer" {label} is both a choice and a position; give the position, unquoted')
        if found := found or {at for at in positions if label.upper() == ascii_uppercase[at : at + 1]}:
            return min(found)
    raise ValueError(
        f'"answer" must be a number from 0 to {len(choices) - 1}, or the right choice\'s text or letter'
    )
