"""The flags that ask for evaluations in idle time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from chain_client.cli.common.options import OptionGroup, panel
from chain_client.cli.common.output import warn
from trainer.evals import DEFAULT_SEED, parse_tasks

if TYPE_CHECKING:
    from chain_client.node.settings import EvalConfig

_SCORES_IN_A_WITNESS = 8

_option = panel("Evaluations")


@dataclass(frozen=True)
class EvalOptions(OptionGroup):
    eval_tasks: Annotated[
        str | None, _option("Comma-separated tasks or task files, to score when idle.", "EVAL_TASKS")
    ] = None
    eval_seed: Annotated[int, _option("Seed for sampling documents.", "EVAL_SEED", min=0)] = DEFAULT_SEED
    eval_task_max_docs: Annotated[
        int | None, _option("Documents per task. Default: all.", "EVAL_TASK_MAX_DOCS", min=1)
    ] = None
    prompt_task: Annotated[bool, _option("Generate text when idle.", "PROMPT_TASK", "--prompt-task")] = False

    def eval_config(self) -> "EvalConfig | None":
        from chain_client.node.settings import EvalConfig

        tasks = parse_tasks(self.eval_tasks or "")
        if len(tasks) > _SCORES_IN_A_WITNESS:
            warn(f"a witness holds {_SCORES_IN_A_WITNESS} scores: those of later tasks are only logged")
        if self.eval_task_max_docs and not tasks:
            warn("--eval-task-max-docs has no effect without --eval-tasks")
        if not tasks and not self.prompt_task:
            return None
        return EvalConfig(tasks, self.eval_seed, self.eval_task_max_docs, self.prompt_task)
