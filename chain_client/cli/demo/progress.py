"""The demo's progress: a bar on a terminal, and a line now and then elsewhere."""

from typing import Any, Self

from rich import progress
from rich.console import Console

from chain_client.text import printable

_LINES = 10


class DemoProgress:
    def __init__(self, steps: int, clients: int) -> None:
        self._steps, self._clients, self._joined, self._step = steps, clients, 0, 0
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("Clients are loading PyTorch", total=steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def show(self, client: str, event: dict[str, Any]) -> None:
        if event["event"] == "Trouble":
            self._console.print(f"warning: {client}: {printable(event['message'])}")
        elif event["event"] == "Joined" and self._joined < self._clients:
            self._joined += 1
            self._console.print(f"{client} has joined.")
        elif event["event"] == "Trained" and event["step"] > self._step:
            step, loss, every = event["step"], event["loss"], max(self._steps // _LINES, 1)
            self._bar.update(self._task, completed=step, description=f"Training, loss {loss:.3f}")
            if not self._console.is_terminal and (self._step == 0 or step // every > self._step // every):
                self._console.print(f"step {step}/{self._steps}: loss {loss:.3f}")
            self._step = step
