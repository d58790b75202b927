"""A row for Weights & Biases at each step that this client trains. Needs the `wandb` extra."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import platformdirs
import psutil
import wandb

from chain_client.node import events
from chain_client.observe.background_sink import background_sink
from chain_client.observe.client_status import ClientStatus
from chain_client.observe.metrics.table import wandb_row
from chain_client.observe.observer import Observer

_STEP = "coordinator/step"
_FINISH_SECONDS = 4.0
_TEARDOWN_SECONDS = 2.0


@dataclass(frozen=True)
class Destination:
    project: str | None
    run: str | None
    group: str | None
    entity: str | None


@contextmanager
def exporting(destination: Destination, observer: Observer) -> Iterator[events.Report]:
    try:
        with background_sink(
            "Weights & Biases", partial(_export, destination, observer), observer.warn
        ) as put:
            yield lambda _: put(observer.picture)
    finally:
        _stop_service()


def _stop_service() -> None:
    """The library would do it as Python exits, and wait minutes for a server that does not answer."""
    teardown = threading.Thread(target=wandb.teardown, daemon=True)
    teardown.start()
    teardown.join(_TEARDOWN_SECONDS)
    for child in psutil.Process().children() if teardown.is_alive() else ():
        with suppress(psutil.Error):
            if child.name() == "wandb-core":
                child.kill()


def _export(destination: Destination, observer: Observer, pictures: Iterator[ClientStatus]) -> None:
    started = next((picture.started for picture in pictures if picture.started), None)
    if started is None:
        return
    folder = os.environ.get("WANDB_DIR") or platformdirs.user_cache_path("chain-client", ensure_exists=True)
    # Left alone, it uploads the command line, which may hold an RPC's key, and all that we print.
    settings = wandb.Settings(
        x_disable_meta=True,
        console="off",
        disable_git=True,
        save_code=False,
        x_save_requirements=False,
        silent=True,
        finish_timeout=_FINISH_SECONDS,
    )
    with wandb.init(
        project=destination.project or "psyche",
        name=destination.run or f"{started.run_id}-{started.wallet}",
        group=destination.group,
        entity=destination.entity,
        dir=folder,
        config={"run_id": started.run_id, "wallet": started.wallet},
        settings=settings,
    ) as run:
        observer(
            events.Notice(
                f"reporting to Weights & Biases: {run.settings.sync_dir if run.offline else run.url}"
            )
        )
        # Its own step may only grow, and an owner can rewind ours.
        run.define_metric("*", step_metric=_STEP)
        logged = None
        for picture in pictures:
            if picture.latest and picture.latest is not logged:
                logged = picture.latest
                run.log(wandb_row(picture) | {_STEP: logged.step})
