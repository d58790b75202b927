"""The `eval` and `generate` commands."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import wrap
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from chain_client.cli.common.options import Json
from chain_client.cli.common.output import LONGEST_LINE, note, report, table, warn
from chain_client.cli.model.tokenize import MAX_SEQ_LEN, Revision, model_folder
from chain_client.errors import UserError
from chain_client.text import printable
from trainer.evals import DEFAULT_SEED, Task, parse_tasks
from trainer.evals.questions import Question
from trainer.parallelism import discover

if TYPE_CHECKING:
    from trainer.evals.text import Tokenizer
    from trainer.models.generate import LocalModel

T = TypeVar("T")

_SAMPLE_LENGTH = 2048  # of token files, which do not state one
_TOKENS_IN_A_READ = 2048
_LARGEST_EXPONENT = 700

Checkpoint = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A model's folder, or its name on the Hugging Face hub.")
]
DeviceName = Annotated[str, typer.Option("--device", help="auto, cpu, mps, cuda or cuda:N.")]
SeqLen = Annotated[
    int | None,
    typer.Option(min=2, max=MAX_SEQ_LEN, metavar="N", help="The most tokens that the model reads at once."),
]


def evaluate(
    checkpoint: Checkpoint,
    tasks: Annotated[
        str, typer.Option("--tasks", metavar="TASKS", help="Names and task files, between commas.")
    ] = "",
    tokens: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Held-out token files or Parquet, for a loss.", readable=False),
    ] = None,
    max_docs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Documents of each task, and samples of --tokens.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Draws the documents and the examples.")] = DEFAULT_SEED,
    seq_len: SeqLen = None,
    revision: Revision = None,
    device: DeviceName = "auto",
    as_json: Json = False,
) -> None:
    """Score a model on tasks, or measure its loss on held-out tokens."""
    chosen = parse_tasks(tasks)
    if not chosen and tokens is None:
        raise UserError("there is nothing to measure: give --tasks or --tokens")
    if tokens is not None and not os.path.isdir(tokens):  # noqa: PTH112 - Path's own raises for a long name
        raise UserError(f"{str(tokens)!r} is no folder: give --tokens a folder of token files or Parquet")
    folder = _folder(checkpoint, revision)
    tokenizer = _tokenizer(folder) if chosen else None
    papers = [(task, task.questions(seed, max_docs)) for task in chosen]  # every download before any scoring
    model = _model(folder, device, seq_len)
    held_out = _held_out(model, tokens, seq_len, max_docs) if tokens is not None else None
    results = [_sit(task, questions, model, tokenizer) for task, questions in papers if tokenizer]
    document = {"checkpoint": checkpoint, "tasks": results, "held_out": held_out}
    report(as_json, document, _lines(results, held_out))


def generate(
    checkpoint: Checkpoint,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    max_tokens: Annotated[
        int, typer.Option(min=1, max=MAX_SEQ_LEN, metavar="N", help="Stop after this many.")
    ] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token each time.")] = 0.7,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The same one gives the same text.")] = 0,
    seq_len: SeqLen = None,
    revision: Revision = None,
    device: DeviceName = "auto",
    as_json: Json = False,
) -> None:
    """Have a model continue a text."""
    from trainer.evals.scoring import until_the_end

    if not math.isfinite(temperature):
        raise typer.BadParameter("give a number such as 0.7", param_hint="--temperature")
    if prompt.encode(errors="replace").decode() != prompt:
        raise UserError("the prompt is not UTF-8 text: check the terminal's encoding")
    folder = _folder(checkpoint, revision)
    tokenizer = _tokenizer(folder)
    if not (start := tokenizer.prompt(prompt)):
        raise UserError("the prompt is empty: give --prompt some text")
    model = _model(folder, device, seq_len)
    if len(start) > model.seq_len:
        warn(f"the model reads only the last {model.seq_len:,} of the prompt's {len(start):,} tokens")
    written = list(until_the_end(model.tokens_after(start, temperature, seed), max_tokens, tokenizer))
    text = tokenizer.decode_after(start, written)
    document = {"prompt": prompt, "text": text, "tokens": written, "ended": written[-1] in tokenizer.ends}
    lines = (prompt + text).replace("\r\n", "\n").expandtabs().split("\n")
    report(as_json, document, (part for line in lines for part in _whole(line)))


def _whole(line: str) -> list[str]:
    return wrap(line, LONGEST_LINE, replace_whitespace=False) or [""]


def _folder(checkpoint: str, revision: str | None) -> Path:
    from trainer.models.source import fetch_model

    return model_folder(checkpoint, revision) or fetch_model(checkpoint, revision)


def _tokenizer(folder: Path) -> "Tokenizer":
    from trainer.evals.text import Tokenizer

    tokenizer = Tokenizer(folder)
    if tokenizer.reads_bytes:
        note("The model has 256 tokens and no tokenizer, so it is given UTF-8 bytes.")
    return tokenizer


def _model(folder: Path, device: str, seq_len: int | None) -> "LocalModel":
    roomiest = max(discover(device).devices, key=lambda one: one.free_memory)
    from trainer.models.generate import LocalModel

    return LocalModel(folder, roomiest, seq_len)


def _sit(
    task: Task, questions: Sequence[Question], model: "LocalModel", tokenizer: "Tokenizer"
) -> dict[str, Any]:
    from trainer.evals.scoring import mark

    right, cut = Counter[str](), 0
    for question in _watched(questions, task.name):
        marks = mark(question, task.metrics, model, tokenizer)
        right.update(marks.right)
        cut += marks.was_cut
    if cut:
        warn(f"{task.name}: {cut:,} of the documents lost their start, to fit {model.seq_len:,} tokens")
    scores = {metric: right[metric] / len(questions) for metric in task.metrics}
    return {"task": task.name, "documents": len(questions), "cut": cut, "scores": scores}


def _held_out(model: "LocalModel", folder: Path, seq_len: int | None, limit: int | None) -> dict[str, Any]:
    from trainer.evals.validation import open_validation

    samples, seq_len = open_validation(
        folder, model.vocab_size, seq_len or min(_SAMPLE_LENGTH, model.seq_len)
    )
    if seq_len > model.seq_len:
        raise UserError(
            f"the rows have {seq_len:,} tokens, and the model reads {model.seq_len:,}: "
            f"give --seq-len {seq_len}, or tokenize into shorter rows"
        )
    count, stride = min(len(samples), limit or len(samples)), max(1, _TOKENS_IN_A_READ // seq_len)
    total, predicted = 0.0, 0
    for first in _watched(range(0, count, stride), "Held-out loss"):
        loss, tokens = model.loss(samples.read(first, min(first + stride, count) - 1))
        total, predicted = total + loss, predicted + tokens
    if not predicted:
        raise UserError(f"every label in {str(folder)!r} is masked, so there is no loss: give other samples")
    loss = total / predicted
    perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
    return {"loss": loss, "perplexity": perplexity, "tokens": predicted, "samples": count, "seq_len": seq_len}


def _watched(items: Sequence[T], title: str) -> Iterator[T]:
    console = Console(stderr=True)
    yield from track(
        items, escape(printable(title)), console=console, transient=True, disable=not console.is_terminal
    )


def _lines(results: Sequence[dict[str, Any]], held_out: dict[str, Any] | None) -> Iterator[str]:
    if results:
        yield from table(
            [
                [
                    result["task"],
                    f"{result['documents']:,} documents",
                    "  ".join(f"{metric} {score:.4f}" for metric, score in result["scores"].items()),
                ]
                for result in results
            ]
        )
    if held_out:
        yield (
            "Held-out loss {loss:.4f}, perplexity {perplexity:.2f}, "
            "over {tokens:,} tokens in {samples:,} samples of {seq_len:,}".format(**held_out)
        )
