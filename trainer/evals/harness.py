"""Questions from lm-eval's task definitions. It loads the data and writes the prompts; `scoring` grades."""

import logging
from pathlib import Path
from typing import Any

from trainer.errors import TrainerError
from trainer.evals.questions import MultipleChoice, OpenQuestion, Question, draw


def questions(source: str, seed: int, limit: int | None) -> list[Question]:
    folder, _, name = source.partition(":")
    try:
        subjects = _subjects(folder, name, seed)
        documents = [(subject, row) for subject in subjects for row in range(len(subject.task_docs))]
        return [_question(subject, subject.task_docs[row]) for subject, row in draw(documents, seed, limit)]
    except Exception as error:  # noqa: BLE001 - three libraries and a download can raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise TrainerError(
            f"cannot load the data of {name} ({cause:.200}): check the network, and the disk under HF_HOME"
        ) from None


def _subjects(folder: str, name: str, seed: int) -> list[Any]:
    """lm-eval's tasks under this name: one, or one for each subject."""
    import datasets
    from lm_eval import tasks
    from lm_eval.api.samplers import ContextSampler

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    # By default it would first read all of its thousands of definitions.
    manager = tasks.TaskManager(include_path=Path(tasks.__file__).parent / folder, include_defaults=False)
    subjects = [subject for _, subject in sorted(manager.load(name)["tasks"].items())]
    for subject in subjects:
        if subject.config.num_fewshot:  # its own sampler takes the first examples, whatever the seed
            subject.sampler = ContextSampler(list(subject.fewshot_docs()), rnd=seed)
    return subjects


def _question(subject: Any, document: dict[str, Any]) -> Question:
    context = subject.fewshot_context(document, subject.config.num_fewshot or 0)
    answer = subject.doc_to_target(document)
    if subject.OUTPUT_TYPE == "generate_until":
        return OpenQuestion(context, answer)
    return MultipleChoice(context, tuple(subject.doc_to_choice(document)), int(answer))
